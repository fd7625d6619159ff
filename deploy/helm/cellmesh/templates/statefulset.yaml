{{- $v := .Values }}
{{- $secrets := include "cellmesh.secrets" . | fromJson }}
{{- $scheme := ternary "https" "http" (not (empty $v.tls.secret)) }}
{{- $domain := $v.peerDomain | default (printf "%s-peers.%s.svc" .Release.Name .Release.Namespace) }}
# Cells are a StatefulSet for the DNS name that each pod gets, which TLS needs.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "cellmesh.labels" . | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-peers
  replicas: {{ $v.replicas }}
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "cellmesh.selector" . | nindent 6 }}
  {{- if $v.services.size }}
  volumeClaimTemplates:
    - metadata: {name: services}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $v.services.size | quote }}}}
        {{- with $v.services.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
  {{- end }}
  template:
    metadata:
      labels: {{- include "cellmesh.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum }}
        {{- with $v.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      terminationGracePeriodSeconds: {{ add $v.preStopSeconds $v.drainSeconds 15 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with $v.serviceAccountName }}
      serviceAccountName: {{ . | quote }}
      {{- end }}
      imagePullSecrets: {{ toJson $v.image.pullSecrets }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- $nodes := deepCopy $v.nodeSelector }}
      {{- with $v.region }}{{ $nodes = merge $nodes (dict "topology.kubernetes.io/region" .) }}{{ end }}
      nodeSelector: {{ toJson $nodes }}
      {{- $tolerations := $v.tolerations }}
      {{- $resources := deepCopy $v.resources }}
      {{- if $v.gpu.count }}
      {{- $tolerations = append $tolerations (dict "key" $v.gpu.resource "operator" "Exists" "effect" "NoSchedule") }}
      {{- $resources = merge $resources (dict "limits" (dict $v.gpu.resource (toString $v.gpu.count))) }}
      {{- end }}
      tolerations: {{ toJson $tolerations }}
      affinity: {{ toJson $v.affinity }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "cellmesh.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: cell
          image: {{ printf "%s:%s" (required "set image.repository to your build of deploy/Dockerfile" $v.image.repository) ($v.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args:
            - cell
            - --config=/etc/cellmesh/config/cell.yaml
            - --name=$(POD_NAME)
            - --advertise={{ $scheme }}://$(POD_NAME).{{ $domain }}:7400
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: CELLMESH_HOME, value: /etc/cellmesh/home}
            {{- if $v.store.tlsSecret }}
            - {name: CELLMESH_STORE_CA, value: /etc/cellmesh/store/ca.crt}
            {{- if $v.store.clientCertificate }}
            - {name: CELLMESH_STORE_CERT, value: /etc/cellmesh/store/tls.crt}
            - {name: CELLMESH_STORE_KEY, value: /etc/cellmesh/store/tls.key}
            {{- end }}
            {{- end }}
            {{- with $v.store.loginSecret }}
            - name: CELLMESH_STORE_USER
              valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: username}}
            - name: CELLMESH_STORE_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: password}}
            {{- if $v.tls.encryptedElsewhere }}
            - {name: CELLMESH_ALLOW_HTTP, value: "1"}
            {{- end }}
            {{- end }}
            {{- with $v.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with $v.blobs.secret }}
          envFrom:
            - secretRef: {name: {{ . | quote }}}
          {{- end }}
          ports:
            - {name: api, containerPort: 7400}
          # /healthz does not depend on the store, so an outage of etcd restarts no cell.
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ upper $scheme }}}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ upper $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ upper $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ $v.preStopSeconds | quote }}]}
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/cellmesh/config, readOnly: true}
            - {name: home, mountPath: /etc/cellmesh/home, readOnly: true}
            {{- if $v.tls.secret }}
            - {name: tls, mountPath: /etc/cellmesh/tls, readOnly: true}
            {{- end }}
            {{- if $v.store.tlsSecret }}
            - {name: store, mountPath: /etc/cellmesh/store, readOnly: true}
            {{- end }}
            {{- if $secrets }}
            - {name: secrets, mountPath: /etc/cellmesh/secrets, readOnly: true}
            {{- end }}
            {{- if $v.blobs.claim }}
            - {name: blobs, mountPath: /var/lib/cellmesh/blobs}
            {{- end }}
            {{- if $v.services.size }}
            - {name: services, mountPath: /var/lib/cellmesh/services}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        # Only these keys are mounted, so a root.key that strayed into the secret reaches no cell.
        - name: home
          projected:
            defaultMode: 288  # 0440
            sources:
              - secret:
                  name: {{ required "set identity.secret to the secret that holds the pool's enrolment" $v.identity.secret | quote }}
                  items:
                    - {key: root.pub, path: root.pub}
                    - {key: pool.key, path: cells/{{ .Release.Name }}.key}
                    - {key: pool.cert, path: cells/{{ .Release.Name }}.cert}
              - secret:
                  name: {{ $v.identity.secret | quote }}
                  optional: true
                  items: [{key: records, path: records/all.record}]
              {{- with $v.identity.ledgerSecret }}
              - secret:
                  name: {{ . | quote }}
                  items:
                    - {key: ledger.key, path: ledger/ledger.key}
                    - {key: ledger.cert, path: ledger/ledger.cert}
              {{- end }}
        {{- with $v.tls.secret }}
        - {name: tls, secret: {secretName: {{ . | quote }}, defaultMode: 288}}
        {{- end }}
        {{- with $v.store.tlsSecret }}
        - {name: store, secret: {secretName: {{ . | quote }}, defaultMode: 288}}
        {{- end }}
        {{- with $secrets }}
        - name: secrets
          projected:
            defaultMode: 288
            sources:
              {{- range $name, $from := . }}
              - secret:
                  name: {{ $from.secret | quote }}
                  items: [{key: {{ $from.key | quote }}, path: {{ $name | quote }}}]
              {{- end }}
        {{- end }}
        {{- with $v.blobs.claim }}
        - {name: blobs, persistentVolumeClaim: {claimName: {{ . | quote }}}}
        {{- end }}
