listen: 0.0.0.0:7400
# Nothing encrypts this traffic, but it never leaves the host. Across hosts, replace this line by `tls`.
encrypted_elsewhere: true
skills: [skills.py]
services: {folder: /var/lib/cellmesh/services}
