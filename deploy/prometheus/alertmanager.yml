# One fault, one notification. Put your own pager and chat in place of the two webhooks.
route:
  receiver: team
  group_by: [instance] # A driver that fails takes all of a host's GPUs with it.
  group_wait: 1m # Longer than an evaluation, so that a critical alert comes in time to inhibit its symptoms.
  group_interval: 5m
  repeat_interval: 1d
  routes:
    - matchers: [severity="info"]
      receiver: nobody

    # A switch or a rack takes many hosts with it, and the brake holds on many at once.
    - matchers: [alertname=~"Gpuwatchd(Down|DrainWithheld)"]
      receiver: pager
      group_by: [alertname]
      repeat_interval: 4h

    - matchers: [severity="critical"]
      receiver: pager
      group_wait: 30s
      repeat_interval: 4h

    - matchers: [alertname="GpuwatchdTestAlert"]
      group_by: [alertname, instance]
      group_wait: 0s
      group_interval: 1m

    - matchers: [alertname=~"Gpuwatchd(StackDrift|DriverDrift|NetworkFabric|NodeNotUpdated)"]
      group_by: [alertname]

    # A bad image is one fault, on however many hosts.
    - matchers: [environment!=""]
      group_by: [environment]

receivers:
  - name: pager
    webhook_configs:
      - url: http://127.0.0.1:5001/pager
        send_resolved: true
  - name: team
    webhook_configs:
      - url: http://127.0.0.1:5001/team
        send_resolved: true
  - name: nobody

inhibit_rules:
  # What was last known of a silent host is not news.
  - source_matchers: [alertname="GpuwatchdDown"]
    target_matchers: [alertname=~"Gpuwatchd.*", severity="warning"]
    equal: [instance]

  # A failed GPU's other symptoms.
  - source_matchers: [alertname=~"Gpuwatchd.*", severity="critical", gpu!=""]
    target_matchers: [alertname=~"Gpuwatchd.*", severity="warning", cause!="selftest"]
    equal: [instance, gpu]

  # Its neighbours report the broken link, and the collector that cannot read it fails.
  - source_matchers: [alertname=~"Gpuwatchd.*", severity="critical"]
    target_matchers: [alertname=~"Gpuwatchd.*", severity="warning", cause=~"interconnect_error|collective_error"]
    equal: [instance]
  - source_matchers: [alertname=~"Gpuwatchd.*", cause=~"gpu_lost|gpu_hang|driver_.*|firmware_error|device_permission"]
    target_matchers: [alertname="GpuwatchdTelemetryStale"]
    equal: [instance]

  # Without a working driver, no environment sees a GPU.
  - source_matchers: [alertname=~"Gpuwatchd.*", severity="critical", cause=~"gpu_lost|driver_.*|fabric_manager"]
    target_matchers: [alertname=~"Gpuwatchd.*", severity="warning", gpu="", cause=~"no_visible_device|gpu_lost|driver_.*|fabric_manager"]
    equal: [instance]

  # A GPU that cannot be read cannot be verified.
  - source_matchers: [alertname="GpuwatchdTelemetryStale"]
    target_matchers: [alertname="GpuwatchdGpuNotVerified"]
    equal: [instance]

  # The comparison after an upgrade finds the case that a probe has reported already.
  - source_matchers: [alertname=~"Gpuwatchd(WrongResult|HsaException|BlasInitFailed|EnvironmentBroken)"]
    target_matchers: [alertname="GpuwatchdUpgradeRegression"]
    equal: [instance, gpu, environment]

  # Slowness that has its reason.
  - source_matchers: [alertname="GpuwatchdThermal"]
    target_matchers: [cause="performance_drop"]
    equal: [instance, gpu]
  - source_matchers: [alertname=~"Gpuwatchd.*", cause=~"thermal_power|performance_drop"]
    target_matchers: [alertname="GpuwatchdGpuSlowerThanPeers"]
    equal: [instance, gpu]
  - source_matchers: [alertname="GpuwatchdUpgradeRegression"]
    target_matchers: [alertname="GpuwatchdGpuSlowerThanPeers"]
    equal: [instance, gpu]
