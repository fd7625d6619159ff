apiVersion: v2
name: cellmesh
description: One pool of cells of a cellmesh mesh
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
