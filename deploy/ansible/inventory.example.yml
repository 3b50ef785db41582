---
gpu:
  hosts:
    gpu01:
    gpu02:
  vars:
    # upgrade.yml stops at a host where a case fails, even one that failed before the upgrade.
    gpuwatchd_upgrade_require_passing: true
    gpuwatchd_config:
      listen: ":20835"
      probes:
        # Also probes beside notebooks that have done no work for 30 minutes.
        # Leave it off under Slurm, where VERIFY_AFTER does that job.
        when_held_idle: true
      policy:
        # Under Slurm, also drains for a warning that an experiment pinned on a card.
        drain_on: hardware
      environment:
        - name: lab
          python: /srv/venvs/lab/bin/python
