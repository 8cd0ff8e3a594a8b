{{- $domain := trimPrefix "gpu." .Values.driverName }}
{{- $types := dict .Values.driverName "gpu" (print "mig." $domain) "mig" (print "share." $domain) "share" }}
{{- if .Values.hamiDeviceClass }}{{ $_ := set $types "hami-core-gpu.project-hami.io" "gpu" }}{{ end }}
{{- range $name, $type := $types }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels: {{- include "kerf.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "{{ $.Values.driverName }}" &&
          device.attributes["{{ $.Values.driverName }}"].type == "{{ $type }}"
{{- end }}
