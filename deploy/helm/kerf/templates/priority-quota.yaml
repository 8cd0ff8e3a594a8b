{{- $classes := list }}
{{- range list .Values.driver .Values.controller }}
{{- if hasPrefix "system-" (.priorityClassName | default "") }}{{ $classes = append $classes .priorityClassName }}{{ end }}
{{- end }}
{{- if $classes }}
# GKE admits pods of a system priority class only into namespaces that have a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: kerf-critical-pods
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson (uniq $classes) }}}
{{- end }}
