# Pods with HAMi's and Volcano's extended resources, which Kerf translates into ResourceClaims.
apiVersion: v1
kind: Pod
metadata:
  name: from-hami
spec:
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 3000
          nvidia.com/gpucores: 30
---
apiVersion: v1
kind: Pod
metadata:
  name: from-volcano
spec:
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        limits:
          volcano.sh/gpu-number: 1
---
apiVersion: v1
kind: Pod
metadata:
  name: from-volcano-share
spec:
  containers:
    - name: main
      image: kerf.local/workload:dev
      command: [gpu-probe, --hold]
      resources:
        limits:
          volcano.sh/gpu-memory: 1024
