# One host on its own. To join a mesh, give its store and blob store, `listen`, `advertise` and `tls`.
store: /var/lib/cellmesh/store.db
blobs: /var/lib/cellmesh/blobs
listen: 127.0.0.1:7400
skills: []
