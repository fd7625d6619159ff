# One host on its own. To join a mesh, give its store and blob store, `listen`, `advertise` and `tls`.
store: /var/lib/cellmesh/store.db
blobs: /var/lib/cellmesh/blobs
services: {folder: /var/lib/cellmesh/services}
listen: 127.0.0.1:7400
skills: []
