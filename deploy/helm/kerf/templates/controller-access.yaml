apiVersion: v1
kind: ServiceAccount
metadata:
  name: kerf-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kerf.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kerf-controller
  labels: {{- include "kerf.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, resourcequotas], verbs: [list, watch]}
  # `patch` is used to remove the quota's scheduling gate.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [resourcequotas/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
  # Used to set the GpuRebootRequired condition.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, list, watch]}
  - {apiGroups: [kerf.dev], resources: [gpunodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [kerf.dev], resources: [gpupolicies], verbs: [list, watch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [kerf-controller, kerf-pods, kerf-checks]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kerf-controller
  labels: {{- include "kerf.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kerf-controller}
subjects:
  - {kind: ServiceAccount, name: kerf-controller, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kerf-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kerf.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [kerf-controller], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kerf-controller], verbs: [get, update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kerf-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kerf.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kerf-controller}
subjects:
  - {kind: ServiceAccount, name: kerf-controller, namespace: {{ .Release.Namespace | quote }}}
