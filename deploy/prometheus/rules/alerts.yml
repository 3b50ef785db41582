# Needs recording.yml. docs/alerts.md describes each alert, and gives the command that points the links at your copy of docs/.
# After a change here, run `python -m grafana`.
groups:
  # Each warning or critical condition raises exactly one of these. None has a `for`, since the daemon has confirmed it already.
  # `blame` is left out because an experiment may sharpen it minutes later, which would make a second alert.
  - name: gpuwatchd.conditions
    rules:
      - alert: GpuwatchdGpuMissing
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="critical", cause="gpu_lost"})
        labels:
          severity: critical
        annotations:
          summary: &where_and_why '{{ $labels.instance }}{{ with $labels.gpu }} GPU {{ . }}{{ end }}{{ with $labels.environment }} in {{ . }}{{ end }}: {{ $labels.cause }}'
          description: The GPU has left the PCI bus or no longer answers. Drain the node.
          runbook_url: &runbook docs/runbook.md#{{ $labels.cause }}

      - alert: GpuwatchdSilentCorruption
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="critical", cause="silent_corruption"})
        labels:
          severity: critical
        annotations:
          summary: *where_and_why
          description: This GPU returns wrong numbers where identical ones do not. Take it out of service and distrust its recent jobs.
          runbook_url: *runbook

      - alert: GpuwatchdEccUncorrectable
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="critical", cause="ecc_uncorrectable"})
        labels:
          severity: critical
        annotations:
          summary: *where_and_why
          description: The GPU had a memory error that it could not correct. Drain it and reset it.
          runbook_url: *runbook

      - alert: GpuwatchdGpuFailed
        expr: |
          max without (blame) (
            gpu:gpuwatchd_condition:held{severity="critical", cause!~"gpu_lost|silent_corruption|ecc_uncorrectable"}
          )
        labels:
          severity: critical
        annotations:
          summary: *where_and_why
          description: The hardware or the driver has failed. `gpuwatchd status` on the host gives the evidence and the next step.
          runbook_url: *runbook

      - alert: GpuwatchdWrongResult
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="warning", cause="wrong_result"})
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: A probe finished, but its numbers are wrong. A passing rerun does not end this.
          runbook_url: *runbook

      - alert: GpuwatchdHsaException
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="warning", cause="hsa_exception"})
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: A kernel trapped on a probe's valid inputs, which nearly always means a bug in this torch or ROCm build.
          runbook_url: *runbook

      - alert: GpuwatchdBlasInitFailed
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="warning", cause="blas_init_failed"})
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: The BLAS library cannot start, so no matrix product runs in this environment.
          runbook_url: *runbook

      - alert: GpuwatchdEccErrors
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="warning", cause=~"ecc_.*|memory_retirement"})
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: The GPU's memory has many errors, or some of it is being retired.
          runbook_url: *runbook

      - alert: GpuwatchdThermal
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="warning", cause="thermal_power"})
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: The GPU is too hot or short of power.
          runbook_url: *runbook

      - alert: GpuwatchdNetworkFabric
        expr: max without (blame) (gpu:gpuwatchd_condition:held{severity="warning", cause="network_fabric"})
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: An InfiniBand or RoCE port is down, flaps, is slow or errs, so jobs across nodes may hang. `gpuwatchd status` on the host names it.
          runbook_url: *runbook

      - alert: GpuwatchdEnvironmentBroken
        expr: |
          max without (blame) (
            gpu:gpuwatchd_condition:held{
              severity="warning", blame="stack",
              cause!~"wrong_result|hsa_exception|blas_init_failed|ecc_.*|memory_retirement|thermal_power|network_fabric"
            }
          )
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: The fault is in this environment's torch, runtime or libraries, and not in the GPU.
          runbook_url: *runbook

      - alert: GpuwatchdGpuDegraded
        expr: |
          max without (blame) (
            gpu:gpuwatchd_condition:held{
              severity="warning", blame!="stack",
              cause!~"wrong_result|hsa_exception|blas_init_failed|ecc_.*|memory_retirement|thermal_power|network_fabric"
            }
          )
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: Jobs may fail or run slowly. `gpuwatchd status` on the host gives the evidence and the next step.
          runbook_url: *runbook

      # A reset can come, and a probe clear it, between two scrapes. The counter has no series before the first.
      - alert: GpuwatchdGpuRecovered
        expr: |
          max without (blame, source) (
            gpuwatchd_failures_total{source="kernel", cause=~"gpu_hang|firmware_error|driver_init_failed"} > 0
            unless (
              gpuwatchd_failures_total{source="kernel", cause=~"gpu_hang|firmware_error|driver_init_failed"}
              <= last_over_time(gpuwatchd_failures_total{source="kernel", cause=~"gpu_hang|firmware_error|driver_init_failed"}[5m] offset 5m)
            )
          )
          and on (instance) last_over_time(gpuwatchd_state_timestamp_seconds[4m] offset 5m)
          unless on (instance, gpu, cause) max_over_time(gpuwatchd_condition[15m])
          unless on (instance) max_over_time(instance:gpuwatchd_paused:info[15m])
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: The kernel reported this fault, and the GPU has passed a probe since. `gpuwatchd events` on the host has the message.
          runbook_url: *runbook

      - alert: GpuwatchdAmdgpuIds
        expr: |
          max without (blame) (gpu:gpuwatchd_condition:held{severity="notice", cause=~"amdgpu_ids_.*"})
          unless on (instance, environment) instance_environment:gpuwatchd_advisory:info
        labels:
          severity: info
        annotations:
          summary: *where_and_why
          description: libdrm's table of GPU names is missing or old. This is cosmetic, and never the reason for a crash.
          runbook_url: *runbook

      # Asked for by hand, so it fires on a paused host too.
      - alert: GpuwatchdTestAlert
        expr: max without (blame) (gpuwatchd_condition{cause="selftest"})
        labels:
          severity: warning
        annotations:
          summary: *where_and_why
          description: Nothing is wrong. Someone ran `gpuwatchd selftest --alert`.
          runbook_url: *runbook

  - name: gpuwatchd.evidence
    rules:
      - alert: GpuwatchdDown
        expr: |
          instance:gpuwatchd_silent:info
          unless on (instance) (instance:gpuwatchd_paused:info and on (instance) instance:gpuwatchd_last_report:timestamp_seconds)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }}: gpuwatchd is not reporting, so nothing is known of its GPUs'
          description: The host or the daemon is down, its metrics are frozen, or Prometheus cannot reach it.
          runbook_url: docs/alerts.md#gpuwatchddown

      # The second half is a daemon that still answers while its loop that reads the host is stuck.
      - alert: GpuwatchdTelemetryStale
        expr: |
          (
            gpuwatchd_collector_success{collector=~"sampler|nvml|amdgpu|kfd"} == 0
            or gpuwatchd_state_timestamp_seconds and on (instance) gpuwatchd_gpu_paused unless on (instance) gpuwatchd_collector_success
          )
          and on (instance) instance:gpuwatchd_reporting:info
          unless on (instance) instance:gpuwatchd_maintenance:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }}: no fresh readings of its GPUs{{ with $labels.collector }} from {{ . }}{{ end }}'
          description: Heat and memory errors go unseen meanwhile. `gpuwatchd status` on the host gives the reason.
          runbook_url: docs/alerts.md#gpuwatchdtelemetrystale

      - alert: GpuwatchdGpuNotVerified
        expr: gpu:gpuwatchd_unverified:info unless on (instance, gpu) gpu:gpuwatchd_busy:info
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} GPU {{ $labels.gpu }}: idle, but not verified'
          description: No recent probe vouches for it, and no job is in the way. `gpuwatchd status` on the host says what is missing.
          runbook_url: docs/alerts.md#gpuwatchdgpunotverified

      - alert: GpuwatchdBusyGpuNotVerified
        expr: gpu:gpuwatchd_unverified:info and on (instance, gpu) gpu:gpuwatchd_busy:info
        for: 1h
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.instance }} GPU {{ $labels.gpu }}: too busy to be verified'
          description: No recent probe vouches for it. It is probed as soon as it falls idle.
          runbook_url: docs/alerts.md#gpuwatchdbusygpunotverified

      - alert: GpuwatchdHostStillPaused
        expr: instance:gpuwatchd_paused:info
        for: 1d
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.instance }}: paused for over a day, so its GPUs are not watched'
          description: '`gpuwatchd status` on the host says who paused it and why.'
          runbook_url: docs/alerts.md#gpuwatchdhoststillpaused

      - alert: GpuwatchdReloadRefused
        expr: gpuwatchd_config_reload_success == 0 unless on (instance) instance:gpuwatchd_maintenance:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }}: gpuwatchd refused its new configuration'
          description: The old one stays in force, and the daemon may not start again. `gpuwatchd config` on the host names the error.
          runbook_url: docs/alerts.md#gpuwatchdreloadrefused

      - alert: GpuwatchdStoreFailing
        expr: gpuwatchd_store_success == 0 unless on (instance) instance:gpuwatchd_maintenance:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }}: gpuwatchd cannot write to its database'
          description: It carries on from memory, and a restart would lose what it has found since.
          runbook_url: docs/alerts.md#gpuwatchdstorefailing

  - name: gpuwatchd.draining
    rules:
      - alert: GpuwatchdDrainWithheld
        expr: max_over_time(gpuwatchd_drain_withheld[3m]) == 1 unless on (instance) instance:gpuwatchd_maintenance:info
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }}: faulty, but left in service because too many nodes are out'
          description: The brake holds. Either many nodes have failed, or one rule or environment is wrong about them all.
          runbook_url: docs/alerts.md#gpuwatchddrainwithheld

      - alert: GpuwatchdNodeNotUpdated
        expr: gpuwatchd_kubernetes_success == 0 unless on (instance) instance:gpuwatchd_maintenance:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }}: gpuwatchd cannot update its node in Kubernetes'
          description: The node's condition and taint are out of date. `gpuwatchd status` in the pod gives the API server's answer.
          runbook_url: docs/alerts.md#gpuwatchdnodenotupdated

  - name: gpuwatchd.stack
    rules:
      - alert: GpuwatchdUpgradeRegression
        expr: |
          max without (verdict) (last_over_time(gpuwatchd_comparison_verdict{verdict="regressed"}[3m]) == 1)
          unless on (instance, gpu, environment) last_over_time(gpuwatchd_comparison_accepted[3m]) == 1
          unless on (instance, environment) instance_environment:gpuwatchd_advisory:info
          unless on (instance) instance:gpuwatchd_maintenance:info
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} GPU {{ $labels.gpu }} in {{ $labels.environment }}: regressed after a change of stack'
          description: '`gpuwatchd baseline` on the host shows what changed and what got worse.'
          runbook_url: docs/alerts.md#gpuwatchdupgraderegression

      - alert: GpuwatchdGpuSlowerThanPeers
        expr: gpu:gpuwatchd_speed_against_peers:min_ratio < 0.85 unless on (instance) instance:gpuwatchd_maintenance:info
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} GPU {{ $labels.gpu }}: slow, at {{ $value | humanizePercentage }} of the median {{ $labels.name }}'
          description: It lags behind the fleet's identical cards with the same torch, timed on the same case and shape.
          runbook_url: docs/alerts.md#gpuwatchdgpuslowerthanpeers

      - alert: GpuwatchdStackDrift
        expr: |
          instance_environment:gpuwatchd_stack:info
          and on (environment, torch, runtime, transformers) (
            count by (environment, platform, torch, runtime, transformers) (instance_environment:gpuwatchd_stack:info)
            <= on (environment, platform) group_left ()
            count by (environment, platform) (instance_environment:gpuwatchd_stack:info) / 2
          )
          unless on (instance) instance:gpuwatchd_maintenance:info
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} in {{ $labels.environment }}: torch {{ $labels.torch }} with {{ $labels.runtime }}{{ with $labels.transformers }} and transformers {{ . }}{{ end }} is not what most hosts run'
          description: A job that spans hosts, or moves between them, meets different software.
          runbook_url: docs/alerts.md#gpuwatchdstackdrift

      - alert: GpuwatchdDriverDrift
        expr: |
          instance_name:gpuwatchd_driver:info
          and on (name, driver) (
            count by (name, driver) (instance_name:gpuwatchd_driver:info)
            <= on (name) group_left ()
            count by (name) (instance_name:gpuwatchd_driver:info) / 2
          )
          unless on (instance) instance:gpuwatchd_maintenance:info
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }}: driver {{ $labels.driver }} is not what most hosts with the {{ $labels.name }} run'
          description: The host may have missed an upgrade, or have had one unattended.
          runbook_url: docs/alerts.md#gpuwatchddriverdrift
