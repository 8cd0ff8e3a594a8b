# The kerf.dev keys count the claims of the namespace's pods.
# Kerf also enforces the device plugin's key, which Kubernetes does not apply to translated pods.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpus
spec:
  hard:
    kerf.dev/memory: 100Gi
    kerf.dev/cores: "200"
    requests.nvidia.com/gpu: "4"
