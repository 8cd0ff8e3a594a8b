# One pod exceeds its memory limit and fails. The other pod on the same GPU keeps running.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: share-3000
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.kerf.dev
            capacity:
              requests: {memory: 3000Mi}
---
apiVersion: v1
kind: Pod
metadata:
  name: neighbour
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: share-3000}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, allocate, 2000Mi, --hold]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: greedy
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: share-3000}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, allocate, 2000Mi, 2000Mi]
      resources:
        claims: [{name: gpu}]
