# A custom DeviceClass for small, recent GPUs, and a pod that uses it.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: inference
spec:
  selectors:
    - cel:
        expression: |
          device.driver == "gpu.kerf.dev" &&
          cel.bind(gpu, device.attributes["gpu.kerf.dev"],
            gpu.type == "gpu" && gpu.cudaComputeCapability.isGreaterThan(semver("8.0.0"))) &&
          device.capacity["gpu.kerf.dev"].memory.isLessThan(quantity("32Gi"))
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: inference
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: inference
---
apiVersion: v1
kind: Pod
metadata:
  name: inference
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: inference}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
