{{- $name := .Release.Name | quote -}}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $name }}
value: 1000000000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {app: raykorn}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app: raykorn}
  template:
    metadata:
      labels: {app: raykorn}
      annotations:
        {{- /* The file is read once, so a change to it must replace the pod. */}}
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ $name }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          args: [up, --foreground, --config, /etc/raykorn/ray-config.yaml]
          env:
            - {name: RAYKORN_STATE_DIR, value: /tmp/state}
            - {name: HOME, value: /tmp}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson .Values.resources }}
          readinessProbe:
            exec: {command: [raykorn, status]}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/raykorn}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: {{ $name }} }}
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
