{{- define "kerf.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels: {{ include "kerf.stringMap" (merge (dict) .Values.metrics.labels (include "kerf.labels" . | fromYaml)) }}
{{- end }}
{{- if .Values.metrics.podMonitors }}
{{- range list "driver" "controller" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kerf-{{ . }}
  {{- include "kerf.monitoringMetadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kerf, app.kubernetes.io/component: {{ . }}}
  podMetricsEndpoints:
    - port: http
      # Keep the namespace and pod labels of a claim's series, which name the workload and not the driver.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- end }}
{{- if .Values.metrics.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kerf
  {{- include "kerf.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kerf-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kerf.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  kerf.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
