{{- define "kerf.labels" -}}
app.kubernetes.io/name: kerf
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kerf.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{/* A map whose values must be strings, though YAML reads `true` or `1` as something else. */}}
{{- define "kerf.stringMap" -}}
{{- $strings := dict }}
{{- range $key, $value := . }}{{ $_ := set $strings $key (toString $value) }}{{ end }}
{{- toJson $strings }}
{{- end }}

{{- define "kerf.linuxNodes" -}}
{{ include "kerf.stringMap" (merge (dict) (. | default dict) (dict "kubernetes.io/os" "linux")) }}
{{- end }}

{{- define "kerf.controllerLabels" -}}
app.kubernetes.io/name: kerf
app.kubernetes.io/component: controller
{{- end }}

{{- define "kerf.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
