# nvidia or amd. A cluster with both takes one release for each.
vendor: ""

# No image is published: build one from deploy/container and push it to your registry.
image:
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# gpuwatchd's configuration, as TOML. The chart sets listen, state_dir and sysroot.
# Unless this names an [[environment]], the image's python3 is probed.
config: ""

# Use "::" where pods have only IPv6.
address: 0.0.0.0
port: 20835

# A folder on each node. Conditions and history must outlive the pod.
stateDir: /var/lib/gpuwatchd

nvidia:
  # Brings in the driver's libraries. Empty where NVIDIA's runtime is the default one.
  runtimeClassName: nvidia
  # Set this where the GPU Operator has cdi.nriPluginEnabled, and so no runtime class. Its plugin serves only
  # the operator's namespace and those in the toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
  nri: false

# What the daemon keeps on its Node. With neither, the pod has no access to the API.
node:
  # The condition GPUProblem, with the cause as its reason.
  condition: false
  # Also the taint gpuwatchd/gpu-problem:NoSchedule, under the [policy] in config. Nothing is evicted.
  taint: false

tls:
  # A Secret with tls.crt and tls.key.
  secretName: ""
  # Demand a client certificate signed by that Secret's ca.crt.
  verifyClients: false

token:
  # A Secret that holds the bearer token.
  secretName: ""
  key: token

# These two need the Prometheus Operator. Give them the labels that your Prometheus selects by.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
  # As the Operator defines it. With TLS it needs at least serverName, since pods are scraped by address.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}
  # Where your copy of docs/ is served, for the runbook links.
  docsUrl: ""

# ConfigMaps for Grafana's dashboard sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# With neither, the nodes that the vendor's GPU operator has labelled, AMD's virtual functions included.
nodeSelector: {}
affinity: {}

# A node that was tainted for a fault is the one to keep watching.
tolerations:
  - operator: Exists

# No limits: a worker that is throttled or killed would look like a slow or broken environment.
resources:
  requests:
    cpu: 50m
    memory: 256Mi

priorityClassName: ""
maxUnavailable: 10%
podLabels: {}
podAnnotations: {}

# For environments, models and scripts that are not in the image.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
