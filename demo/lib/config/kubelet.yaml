apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication:
  webhook: {enabled: false}
  x509: {clientCAFile: /var/lib/node/ca.crt}
authorization: {mode: AlwaysAllow}
maxPods: 250
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
volumePluginDir: /run/node/flex
# The remaining settings keep the kubelet from managing the host's resources.
cgroupsPerQOS: false
enforceNodeAllocatable: []
oomScoreAdj: 0
failSwapOn: false
makeIPTablesUtilChains: false
resolvConf: ""
# No DNS server runs at this address, but without one every pod gets a warning event.
clusterDNS: [10.96.0.10]
evictionHard: {nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
