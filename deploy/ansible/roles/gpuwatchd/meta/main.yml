---
galaxy_info:
  role_name: gpuwatchd
  namespace: gpuwatchd
  author: The gpuwatchd project
  description: Installs, upgrades and configures the gpuwatchd service
  license: Apache-2.0
  min_ansible_version: "2.14"
dependencies: []
