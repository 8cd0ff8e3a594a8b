{{- define "kerf.uninstallMetadata" -}}
name: kerf-uninstall
labels: {{- include "kerf.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
# These objects exist only while the chart is being uninstalled.
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kerf.uninstallMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "kerf.uninstallMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [deletecollection]}
  - {apiGroups: [kerf.dev], resources: [gpunodes], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [kerf-controller, kerf-pods]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kerf.uninstallMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets, deployments], resourceNames: [kerf-driver, kerf-controller], verbs: [get, list, watch, delete]}
  - {apiGroups: ["", coordination.k8s.io], resources: [secrets, leases], resourceNames: [kerf-controller], verbs: [delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create]}
{{- range $scope := list "Cluster" "" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $scope }}RoleBinding
metadata:
  {{- if not $scope }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  {{- include "kerf.uninstallMetadata" $ | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $scope }}Role, name: kerf-uninstall}
subjects:
  - {kind: ServiceAccount, name: kerf-uninstall, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kerf.uninstallMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: kerf-uninstall
      restartPolicy: Never
      nodeSelector: {{ include "kerf.linuxNodes" .Values.controller.nodeSelector }}
      affinity: {{ toJson .Values.controller.affinity }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: uninstall
          image: {{ include "kerf.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/kerf-controller, uninstall]
          args:
            - --driver-name={{ .Values.driverName }}
            - --namespace={{ .Release.Namespace }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- include "kerf.unprivileged" . | nindent 12 }}
