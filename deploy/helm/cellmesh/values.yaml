# A release is one pool of cells, and has the pool's name: `cellmesh enroll --pool RELEASE`.

image:
  repository: ""  # Required: your build of deploy/Dockerfile, or an image made from it.
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 3
maxUnavailable: 1

identity:
  secret: ""  # Required. Keys: root.pub, pool.key, pool.cert, and optionally records.
  ledgerSecret: ""  # Keys: ledger.key, ledger.cert. At least one pool of the mesh needs it.

store:
  address: ""  # Required: etcds://HOST:PORT,HOST:PORT/NAMESPACE.
  tlsSecret: ""  # Keys: ca.crt, and with clientCertificate also tls.crt and tls.key.
  clientCertificate: true
  loginSecret: ""  # Keys: username, password.

blobs:  # One of address and claim is required.
  address: ""  # s3://BUCKET/PREFIX.
  secret: ""  # Its keys become variables: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION...
  claim: ""  # A ReadWriteMany claim that every pool of the mesh mounts.

# For the built-in database and bucket of service_call: a volume for each pod, of which the mesh uses one.
# Before you set it on a running release: kubectl delete statefulset RELEASE --cascade=orphan
services:
  size: ""  # Such as 5Gi. Without it their steps fail, unless another pool has them.
  storageClass: ""  # Default: the cluster's.

tls:  # One of secret and encryptedElsewhere is required.
  secret: ""  # Keys: tls.crt, tls.key, ca.crt. For *.PEER_DOMAIN and the names that clients use.
  encryptedElsewhere: false  # A service mesh or the network encrypts traffic between pods.

metrics:
  tokenSecret: ""  # Key: token. Without it, /metrics is open and shows only totals.

# A cell advertises POD.PEER_DOMAIN. Default: RELEASE-peers.NAMESPACE.svc
peerDomain: ""

# These three must be what the pool was enrolled with, or its cells refuse to start.
region: ""  # The label `region`. Pods also keep to nodes of that topology.kubernetes.io/region.
topology: {}
clearance: ""

gpu:
  count: 0  # For each cell.
  resource: nvidia.com/gpu

slots: 64
drainSeconds: 25
# A stopping pod serves on for this long, until the Service sends it no more requests.
preStopSeconds: 5

skills: []  # Modules in the image.
skillFiles: {}  # By name without .py: --set-file skillFiles.billing=billing.py
secrets: {}  # NAME: {secret: SECRET, key: KEY} gives the config's ${{ secrets.NAME }}.
config: {}  # Further keys of a cell's config: tools, services, api...
env: []

service:
  type: ClusterIP
  annotations: {}
serviceAccountName: ""
resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 1Gi}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
