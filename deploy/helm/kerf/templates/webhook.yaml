apiVersion: v1
kind: Service
metadata:
  name: kerf-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  selector: {{- include "kerf.controllerLabels" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
# The controller sets caBundle and objectSelector.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: kerf-controller
  labels: {{- include "kerf.labels" . | nindent 4 }}
webhooks:
  - name: capacity.kerf.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # Fail closed: if the API server dropped a capacity request, the claim would get a whole GPU.
    failurePolicy: Fail
    clientConfig:
      service: {name: kerf-controller, namespace: {{ .Release.Namespace | quote }}, path: /claims}
    rules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [resourceclaims, resourceclaimtemplates]
    matchConditions:
      - name: requests-capacity
        expression: >-
          (request.kind.kind == "ResourceClaim" ? dyn(object.spec) : dyn(object.spec).spec).?devices.?requests.orValue([]).exists(r,
            r.?exactly.?capacity.hasValue() || r.?firstAvailable.orValue([]).exists(choice, has(choice.capacity)))
      - name: not-the-controllers-probe
        expression: request.userInfo.username != "system:serviceaccount:{{ .Release.Namespace }}:kerf-controller"
{{- /* The scope of these webhooks depends on the cluster's state, so the controller sets it. */}}
{{- range $kind, $name := dict "Mutating" "kerf-pods" "Validating" "kerf-checks" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}WebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "kerf.labels" $ | nindent 4 }}
{{- end }}
