# A claim is deallocated only when no pod has it reserved. The replacements of evicted pods would reserve it
# first, and so keep it allocated to its failed GPU indefinitely.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kerf-closed-claims
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: kerf.dev/closed, operator: Exists}]
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  validations:
    - expression: >-
        !oldObject.?status.?allocation.hasValue() || object.?status.?reservedFor.orValue([]).all(pod,
          pod in oldObject.status.?reservedFor.orValue([]))
      message: the claim's GPU has failed; the claim will be allocated anew when the pods that hold it have gone
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kerf-closed-claims
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  policyName: kerf-closed-claims
  validationActions: [Deny]
