---
# The clone on the controller that this role lies in, and the commit, branch or tag to install from it.
gpuwatchd_source: "{{ role_path }}/../../../.."
gpuwatchd_version: HEAD

# The configuration file, as docs/configuration.md describes it. Empty leaves a host's own file alone.
gpuwatchd_config: {}
# Hides the file from the host's users, for one that holds a token.
gpuwatchd_config_private: false

# Root-equivalent: it puts the service in the group docker.
gpuwatchd_docker: false
gpuwatchd_apptainer: false

# The Python, 3.10 or newer, to build on. Empty picks the system's.
gpuwatchd_python: ""
# Variables for pip, such as PIP_INDEX_URL or https_proxy.
gpuwatchd_pip_environment: {}

# Whether a host fails when the service runs but an environment lacks something.
gpuwatchd_fail_on_warnings: false
