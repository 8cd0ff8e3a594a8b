apiVersion: v1
kind: ServiceAccount
metadata:
  name: kerf-driver
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kerf.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kerf-driver
  labels: {{- include "kerf.labels" . | nindent 4 }}
rules:
  # `list` is used only to rebuild corrupt claim checkpoints.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [kerf.dev], resources: [gpunodes], verbs: [get, list, watch, create]}
  - {apiGroups: [kerf.dev], resources: [gpunodes/status], verbs: [update]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kerf-driver
  labels: {{- include "kerf.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kerf-driver}
subjects:
  - {kind: ServiceAccount, name: kerf-driver, namespace: {{ .Release.Namespace | quote }}}
---
# RBAC cannot confine a service account to one node's objects.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kerf-driver-own-node
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
      - apiGroups: [kerf.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [gpunodes, gpunodes/status]
  matchConditions:
    - name: from-the-driver
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:kerf-driver"
  variables:
    - name: written
      expression: 'request.operation == "DELETE" ? oldObject : object'
    - name: node
      expression: >-
        request.kind.kind == "GpuNode" ? variables.written.metadata.name :
        variables.written.spec.driver == "{{ .Values.driverName }}" ? variables.written.spec.?nodeName.orValue("") : ""
  validations:
    - expression: variables.node in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      message: kerf-driver may only write the GpuNode and the {{ .Values.driverName }} slices of the node that it runs on
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kerf-driver-own-node
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  policyName: kerf-driver-own-node
  validationActions: [Deny]
