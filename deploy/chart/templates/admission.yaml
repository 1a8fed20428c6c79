{{- if .Values.admission.enabled -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-admission
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector: {app: raykorn}
  ports: [{port: {{ .Values.admission.port }} }]
{{- /* The scheduler fills these two in. They are here so that `helm uninstall` removes them. */}}
{{- range list "Mutating" "Validating" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ . }}WebhookConfiguration
metadata:
  name: raykorn-{{ $.Values.schedulerName }}
{{- end }}
{{- end }}
