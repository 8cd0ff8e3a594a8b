# One claim with two requests. Each container uses one of them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: train-and-serve
spec:
  spec:
    devices:
      requests:
        - name: train
          exactly:
            deviceClassName: gpu.kerf.dev
            count: 2
        - name: serve
          exactly:
            deviceClassName: gpu.kerf.dev
            capacity:
              requests: {memory: 2Gi, cores: "10"}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-and-serve
spec:
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: train-and-serve}
  containers:
    - name: train
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpus, request: train}]
    - name: serve
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpus, request: serve}]
