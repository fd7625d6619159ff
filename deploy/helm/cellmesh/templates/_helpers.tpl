{{- define "cellmesh.selector" -}}
app.kubernetes.io/name: cellmesh
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "cellmesh.labels" -}}
{{ include "cellmesh.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "cellmesh.secrets" -}}
{{- $secrets := deepCopy .Values.secrets }}
{{- with .Values.metrics.tokenSecret }}
{{- if hasKey $secrets "metrics_token" }}{{ fail "secrets.metrics_token is set by metrics.tokenSecret: give yours another name" }}{{ end }}
{{- $_ := set $secrets "metrics_token" (dict "secret" . "key" "token") }}
{{- end }}
{{- toJson $secrets }}
{{- end }}

{{- define "cellmesh.config" -}}
{{- $v := .Values }}
{{- if eq (empty $v.blobs.address) (empty $v.blobs.claim) }}
{{- fail "cells need one shared blob store: set either blobs.address or blobs.claim" }}
{{- end }}
{{- $config := dict "listen" "0.0.0.0:7400" "slots" $v.slots "drain_seconds" $v.drainSeconds }}
{{- $_ := set $config "store" (required "set store.address to the mesh's etcd" $v.store.address) }}
{{- $_ := set $config "blobs" ($v.blobs.address | default "/var/lib/cellmesh/blobs") }}
{{- $_ := set $config "gpu" (gt (int $v.gpu.count) 0) }}
{{- if $v.tls.secret }}
{{- $_ := set $config "tls" (dict "cert" "/etc/cellmesh/tls/tls.crt" "key" "/etc/cellmesh/tls/tls.key" "ca" "/etc/cellmesh/tls/ca.crt") }}
{{- else if $v.tls.encryptedElsewhere }}
{{- $_ := set $config "encrypted_elsewhere" true }}
{{- else }}
{{- fail "traffic between cells must be encrypted: set tls.secret, or tls.encryptedElsewhere if a service mesh does it" }}
{{- end }}
{{- $topology := deepCopy $v.topology }}
{{- with $v.region }}{{ $_ := set $topology "region" . }}{{ end }}
{{- with $topology }}{{ $_ := set $config "topology" . }}{{ end }}
{{- with $v.clearance }}{{ $_ := set $config "clearance" . }}{{ end }}
{{- $skills := $v.skills }}
{{- range $name, $_ := $v.skillFiles }}{{ $skills = append $skills (printf "%s.py" $name) }}{{ end }}
{{- $_ := set $config "skills" $skills }}
{{- $secrets := dict }}
{{- range $name, $_ := include "cellmesh.secrets" . | fromJson }}{{ $_ := set $secrets $name (dict "file" (printf "/etc/cellmesh/secrets/%s" $name)) }}{{ end }}
{{- $_ := set $config "secrets" $secrets }}
{{- if $v.metrics.tokenSecret }}{{ $_ := set $config "metrics_token" "${{ secrets.metrics_token }}" }}{{ end }}
{{- range $key, $value := $v.config }}
{{- if hasKey $config $key }}{{ fail (printf "config.%s is set by the chart: use the chart's own value for it" $key) }}{{ end }}
{{- $_ := set $config $key $value }}
{{- end }}
{{- if $v.services.size }}
{{- $_ := set $config "services" (merge (dict "folder" "/var/lib/cellmesh/services") ($config.services | default dict)) }}
{{- end }}
{{- toYaml $config }}
{{- end }}
