apiVersion: v2
name: kerf
description: A Kubernetes DRA driver for NVIDIA GPUs, whole, in MIG partitions or in shares
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
