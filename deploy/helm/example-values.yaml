# For `helm install eu`, with the secrets that docs/deployment.md makes.
image:
  repository: registry.example.com/cellmesh
identity:
  secret: eu-identity
  ledgerSecret: ledger
store:
  address: etcds://etcd.store.svc:2379
  tlsSecret: etcd-client
blobs:
  address: s3://blobs/mesh
  secret: bucket
tls:
  secret: eu-tls
metrics:
  tokenSecret: scrape
region: eu-west-1
clearance: confidential
