apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "cellmesh.labels" . | nindent 4 }}
data:
  cell.yaml: |
    {{- include "cellmesh.config" . | nindent 4 }}
  {{- range $name, $text := .Values.skillFiles }}
  {{ $name }}.py: {{ toJson $text }}
  {{- end }}
