apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kerf-driver
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kerf.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kerf
      app.kubernetes.io/component: driver
  # The new driver is ready before the old one stops, so the kubelet always has one to call.
  updateStrategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "kerf.labels" . | nindent 8 }}
        app.kubernetes.io/component: driver
      annotations: {{ include "kerf.stringMap" .Values.driver.podAnnotations }}
    spec:
      serviceAccountName: kerf-driver
      # NVML names processes by their PIDs on the node, and hides those of other namespaces.
      hostPID: true
      priorityClassName: {{ .Values.driver.priorityClassName | quote }}
      nodeSelector: {{ include "kerf.linuxNodes" .Values.driver.nodeSelector }}
      affinity: {{ toJson .Values.driver.affinity }}
      tolerations: {{ toJson .Values.driver.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: driver
          image: {{ include "kerf.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/kerf-driver, run]
          args:
            - --host-root=/host
            - --http-ip=$(POD_IP)
            - --driver-name={{ .Values.driverName }}
            - {{ print "--kubelet-dir=" .Values.kubeletDir | quote }}
            - --nvml-deadline={{ .Values.driver.nvmlDeadline }}
            - --reclaim-interval={{ .Values.driver.reclaimInterval }}
            - --mig-poll-interval={{ .Values.driver.migPollInterval }}
            - --log-level={{ .Values.logLevel }}
            {{- with .Values.nvidiaDriverRoot }}
            - {{ print "--nvidia-driver-root=" . | quote }}
            {{- end }}
            {{- with (.Values.limiter).hamiLibrary }}
            - {{ print "--hami-library=" . | quote }}
            {{- end }}
            {{- range $feature, $allowed := .Values.gpuDirect }}
            {{- if $allowed }}
            - --gpu-direct={{ $feature }}
            {{- end }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Keeps NVIDIA's container runtime, if it is the node's default, out of this container.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          resources: {{ toJson .Values.driver.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # NVML must open every GPU's device node.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            # The NVIDIA driver may be anywhere, and may be mounted after this pod has started.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # The driver creates device nodes here for pods in user namespaces.
            - {name: dev, mountPath: /host/dev}
            - {name: plugin, mountPath: {{ printf "%s/plugins/%s" .Values.kubeletDir .Values.driverName | clean | quote }}}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" .Values.kubeletDir | clean | quote }}}
            - {name: cdi, mountPath: /var/run/cdi}
            # The driver mounts a tmpfs here for the CDI hook, because /run may be noexec.
            - {name: run, mountPath: /run/kerf, mountPropagation: Bidirectional}
            # The driver links the socket here through which NVML disables persistence mode.
            - {name: persistenced, mountPath: /var/run/nvidia-persistenced}
      volumes:
        - name: host
          hostPath: {path: /}
        - name: dev
          hostPath: {path: /dev}
        - name: plugin
          hostPath: {path: {{ printf "%s/plugins/%s" .Values.kubeletDir .Values.driverName | clean | quote }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ printf "%s/plugins_registry" .Values.kubeletDir | clean | quote }}, type: Directory}
        - name: cdi
          hostPath: {path: {{ .Values.cdiDir | quote }}, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/kerf, type: DirectoryOrCreate}
        - name: persistenced
          emptyDir: {}
