# One particular GPU: by its UUID, or by its index. An index is per node, so add a nodeSelector to the pod.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: particular-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.kerf.dev
            selectors:
              - cel:
                  expression: >-
                    device.attributes["gpu.kerf.dev"].uuid == "GPU-6f1c2a34-0b5d-4c7e-9a18-3d2e5f607b91" ||
                    device.attributes["gpu.kerf.dev"].index == 1
---
apiVersion: v1
kind: Pod
metadata:
  name: particular-gpu
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: particular-gpu}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
