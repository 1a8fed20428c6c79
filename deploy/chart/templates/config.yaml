{{- $kubernetes := dict "namespace" .Release.Namespace "scheduler_name" .Values.schedulerName -}}
{{- with .Values.admission -}}
{{- if .enabled -}}
{{- $service := printf "%s-admission" $.Release.Name -}}
{{- $_ := set $kubernetes "admission" (dict "service" $service "port" .port "failure_policy" .failurePolicy) -}}
{{- end -}}
{{- end -}}
{{- $config := dict "backend" "kubernetes" "api" (dict "port" 9080) "kubernetes" $kubernetes -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
data:
  ray-config.yaml: |
    {{- mergeOverwrite $config .Values.config | toYaml | nindent 4 }}
