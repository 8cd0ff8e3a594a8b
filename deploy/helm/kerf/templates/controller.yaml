apiVersion: apps/v1
kind: Deployment
metadata:
  name: kerf-controller
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {{- include "kerf.controllerLabels" . | nindent 6 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "kerf.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
      annotations: {{ include "kerf.stringMap" .Values.controller.podAnnotations }}
    spec:
      serviceAccountName: kerf-controller
      priorityClassName: {{ .Values.controller.priorityClassName | quote }}
      nodeSelector: {{ include "kerf.linuxNodes" .Values.controller.nodeSelector }}
      affinity: {{ toJson .Values.controller.affinity }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kerf.controllerLabels" . | nindent 14 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: controller
          image: {{ include "kerf.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/kerf-controller, run]
          args:
            - --driver-name={{ .Values.driverName }}
            - --idle-timeout={{ .Values.controller.idleTimeout }}
            - --stranded-timeout={{ .Values.controller.strandedTimeout }}
            - --concurrent-repairs={{ .Values.repair.concurrent | int }}
            - --breaker-gpus={{ .Values.repair.breakerGpus | int }}
            - --breaker-percent={{ .Values.repair.breakerPercent }}
            - --log-level={{ .Values.logLevel }}
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: https, containerPort: 8443}
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 10
          # The webhook must keep serving until the Service has removed this pod from its endpoints.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson .Values.controller.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- include "kerf.unprivileged" . | nindent 12 }}
