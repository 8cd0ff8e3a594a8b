# The name of the DRA driver and of its DeviceClass. The other DeviceClasses replace the prefix "gpu." with "mig." and "share.".
driverName: gpu.kerf.dev
# Adds the DeviceClass of HAMi's DRA driver, hami-core-gpu.project-hami.io.
hamiDeviceClass: false

image:
  repository: kerf.local/kerf
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The root directory of the NVIDIA driver on the nodes. By default, the standard locations are searched.
nvidiaDriverRoot: ""
# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet
# The directory from which the container runtime reads CDI specs.
cdiDir: /var/run/cdi

limiter:
  # The path of HAMi's libvgpu.so on the nodes, to use in place of Kerf's own limiter.
  hamiLibrary: ""

# Gives every container with a GPU these devices, on the nodes that have them.
gpuDirect:
  # GDRCopy's /dev/gdrdrv.
  gdrcopy: false
  # GPUDirect Storage's /dev/nvidia-fs*.
  storage: false

repair:
  # The maximum number of GPUs in the cluster that are drained, reset or verified concurrently.
  concurrent: 3
  # The circuit breaker stops evictions and resets when this many GPUs, and this percentage of all GPUs,
  # fail within five minutes.
  breakerGpus: 4
  breakerPercent: 10

# The driver and the controller always serve /metrics on port 8080.
metrics:
  # podMonitors and alerts require the Prometheus Operator.
  podMonitors: false
  alerts: false
  # Labels for the monitoring objects, for a Prometheus that selects them by label.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false

# One of error, warn, info, debug and trace.
logLevel: info

driver:
  # The timeout of one NVML call, after which its GPU is reported as hung.
  nvmlDeadline: 20s
  # The interval at which the checkpoints of deleted claims are garbage-collected.
  reclaimInterval: 30s
  # The interval at which MIG modes and instances are polled for external changes.
  migPollInterval: 60s
  # The driver is idle on a node without GPUs. Select the GPU nodes to keep its pods off the other nodes.
  nodeSelector: {}
  affinity: {}
  # A pod with a claim cannot finish terminating without the driver, so it tolerates every taint.
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  podAnnotations: {}
  resources:
    requests:
      cpu: 10m
      memory: 32Mi

controller:
  # One replica is the leader. All replicas serve the webhooks.
  replicas: 1
  # How long a GPU stays in MIG mode with nothing allocated.
  idleTimeout: 2m
  # How long a pod may be bound to a device that cannot be prepared.
  strandedTimeout: 30s
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  podAnnotations: {}
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
