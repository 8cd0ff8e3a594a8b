# Two pods reference one ResourceClaim, so its memory limit applies to both together.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: team-share
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.kerf.dev
          capacity:
            requests: {memory: 4Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: first
spec:
  resourceClaims:
    - {name: gpu, resourceClaimName: team-share}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: second
spec:
  resourceClaims:
    - {name: gpu, resourceClaimName: team-share}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
