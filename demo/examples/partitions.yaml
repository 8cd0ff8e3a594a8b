# Three MIG partitions of an H100: two by profile, and the smallest that has 30Gi.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-1g
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.kerf.dev
            selectors:
              - cel: {expression: 'device.attributes["gpu.kerf.dev"].profile == "1g.10gb"'}
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-1g
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: mig-1g}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-2g
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.kerf.dev
            selectors:
              - cel: {expression: 'device.attributes["gpu.kerf.dev"].profile == "2g.20gb"'}
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-2g
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: mig-2g}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-by-size
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.kerf.dev
            capacity:
              requests: {memory: 30Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-by-size
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: mig-by-size}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
