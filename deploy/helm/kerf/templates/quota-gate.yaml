# Without this policy, a user who can update a pod could remove its scheduling gate and bypass the GPU quota.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kerf-quota-gate
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: was-gated
      expression: oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == "kerf.dev/quota")
  validations:
    - expression: >-
        request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:kerf-controller" ||
        object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == "kerf.dev/quota")
      message: Kerf lifts the gate kerf.dev/quota itself, when the pod fits its namespace's quota
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kerf-quota-gate
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  policyName: kerf-quota-gate
  validationActions: [Deny]
