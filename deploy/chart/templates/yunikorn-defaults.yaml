{{- with .Values.yunikornDefaults -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: yunikorn-defaults
  namespace: {{ $.Release.Namespace | quote }}
data:
  {{- range $key, $value := . }}
  {{ $key | quote }}: {{ if kindIs "string" $value }}{{ $value | toJson }}{{ else }}{{ $value | toJson | quote }}{{ end }}
  {{- end }}
{{- end }}
