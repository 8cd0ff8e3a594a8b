# Each replica gets a whole GPU. If the GPU fails, its pod is evicted and the replacement gets another.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: server
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.kerf.dev
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  selector:
    matchLabels: {app: server}
  template:
    metadata:
      labels: {app: server}
    spec:
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: server}
      containers:
        - name: main
          image: kerf.local/workload:dev
          command: [gpu-probe, allocate, 1Gi, --hold]
          resources:
            claims: [{name: gpu}]
