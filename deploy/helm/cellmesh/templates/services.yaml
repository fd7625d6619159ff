apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "cellmesh.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "cellmesh.selector" . | nindent 4 }}
  ports:
    - {name: api, port: 7400, targetPort: api}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-peers
  labels: {{- include "cellmesh.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A draining cell is not ready, and peers must still collect its receipts.
  publishNotReadyAddresses: true
  selector: {{- include "cellmesh.selector" . | nindent 4 }}
  ports:
    - {name: api, port: 7400, targetPort: api}
