# One pod on a whole GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.kerf.dev
---
apiVersion: v1
kind: Pod
metadata:
  name: whole-gpu
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: whole-gpu}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
