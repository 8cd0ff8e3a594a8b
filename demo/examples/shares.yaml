# Two busy pods, each with its own share. The scheduler packs them onto one GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: small-share
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.kerf.dev
            capacity:
              requests: {memory: 3000Mi, cores: "30"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: large-share
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.kerf.dev
            capacity:
              requests: {memory: 10Gi, cores: "70"}
---
apiVersion: v1
kind: Pod
metadata:
  name: small-share
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: small-share}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, compute, 10s, --hold]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: large-share
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: large-share}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, compute, 10s, --hold]
      resources:
        claims: [{name: gpu}]
