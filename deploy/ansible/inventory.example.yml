---
gpu:
  hosts:
    gpu01:
    gpu02:
  vars:
    gpuwatchd_config:
      listen: ":20835"
      environment:
        - name: lab
          python: /srv/venvs/lab/bin/python
