# A B200 if the cluster has one free, and otherwise a share of any GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: best-available
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: blackwell
              deviceClassName: gpu.kerf.dev
              selectors:
                - cel:
                    expression: device.attributes["gpu.kerf.dev"].architecture == "Blackwell"
            - name: any
              deviceClassName: gpu.kerf.dev
              capacity:
                requests: {memory: 8Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: best-available
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: best-available}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu, request: gpu}]
