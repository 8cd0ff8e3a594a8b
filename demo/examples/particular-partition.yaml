# One particular MIG partition: by GPU, profile and first memory slice. parentUUID can replace index.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: particular-partition
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.kerf.dev
            selectors:
              - cel:
                  expression: >-
                    device.attributes["gpu.kerf.dev"].index == 1 &&
                    device.attributes["gpu.kerf.dev"].profile == "2g.20gb" &&
                    device.attributes["gpu.kerf.dev"].placement == 2
---
apiVersion: v1
kind: Pod
metadata:
  name: particular-partition
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: particular-partition}
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        claims: [{name: gpu}]
