# Admin access: a monitor gets every GPU of its node, allocated or not, and consumes none.
# Its namespace needs:
#   kubectl label namespace NAME resource.kubernetes.io/admin-access=true
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: every-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.kerf.dev
            allocationMode: All
            adminAccess: true
            # Without this, the scheduler skips GPUs that have any allocation.
            capacity:
              requests: {memory: "0"}
---
apiVersion: v1
kind: Pod
metadata:
  name: monitor
spec:
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: every-gpu}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpus}]
