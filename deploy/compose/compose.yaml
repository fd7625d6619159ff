# Three etcd members and three cells on one host. See docs/deployment.md.
name: cellmesh

x-etcd: &etcd
  image: gcr.io/etcd-development/etcd:v3.5.35
  restart: unless-stopped
  networks: [store]
  healthcheck:
    test: [CMD, etcdctl, endpoint, health, "--endpoints=http://127.0.0.1:2379"]
    interval: 10s

x-etcd-settings: &etcd-settings
  ETCD_DATA_DIR: /var/lib/etcd/data
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_INITIAL_CLUSTER: etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380,etcd-3=http://etcd-3:2380

x-cellmesh: &cellmesh
  image: cellmesh:local
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-cell: &cell
  <<: *cellmesh
  init: true
  restart: unless-stopped
  # Above drain_seconds, so that a cell is not killed while it finishes its steps.
  stop_grace_period: 40s
  networks: [default, store]
  environment: &stores
    CELLMESH_STORE: etcd://etcd-1:2379,etcd-2:2379,etcd-3:2379
    CELLMESH_BLOBS: /var/lib/cellmesh/blobs
  volumes:
    - home:/var/lib/cellmesh/home:ro
    - blobs:/var/lib/cellmesh/blobs
    - services:/var/lib/cellmesh/services
    # For the files of running steps, since /tmp is in memory.
    - scratch:/var/tmp
    - ./config:/etc/cellmesh:ro
  depends_on:
    enroll: {condition: service_completed_successfully}
    etcd-1: {condition: service_started}
    etcd-2: {condition: service_started}
    etcd-3: {condition: service_started}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:7400/readyz')"]
    interval: 10s
    start_period: 30s

services:
  etcd-1:
    <<: *etcd
    command: [etcd, --name=etcd-1, "--advertise-client-urls=http://etcd-1:2379", "--initial-advertise-peer-urls=http://etcd-1:2380"]
    environment: *etcd-settings
    volumes: ["etcd-1:/var/lib/etcd"]
  etcd-2:
    <<: *etcd
    command: [etcd, --name=etcd-2, "--advertise-client-urls=http://etcd-2:2379", "--initial-advertise-peer-urls=http://etcd-2:2380"]
    environment: *etcd-settings
    volumes: ["etcd-2:/var/lib/etcd"]
  etcd-3:
    <<: *etcd
    command: [etcd, --name=etcd-3, "--advertise-client-urls=http://etcd-3:2379", "--initial-advertise-peer-urls=http://etcd-3:2380"]
    environment: *etcd-settings
    volumes: ["etcd-3:/var/lib/etcd"]

  # It makes the mesh once. At each start it renews the certificates, which carry the level keys.
  enroll:
    <<: *cellmesh
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    pull_policy: build
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        cellmesh enroll --pool cell --clearance secret --out /var/lib/cellmesh/home
        cellmesh enroll --ledger --out /var/lib/cellmesh/home
    environment:
      CELLMESH_HOME: /var/lib/cellmesh/root
    volumes:
      - root:/var/lib/cellmesh/root
      - home:/var/lib/cellmesh/home

  # For commands that need both the root key and the store: `docker compose run --rm root rotate level`.
  root:
    <<: *cellmesh
    profiles: [root]
    networks: [store]
    environment:
      <<: *stores
      CELLMESH_HOME: /var/lib/cellmesh/root
    volumes:
      - root:/var/lib/cellmesh/root
      - blobs:/var/lib/cellmesh/blobs

  cell-1:
    <<: *cell
    hostname: cell-1
    command: [cell, --config, /etc/cellmesh/cell.yaml, --name, cell-1, --advertise, "http://cell-1:7400"]
    ports: ["127.0.0.1:7400:7400"]
  cell-2:
    <<: *cell
    hostname: cell-2
    command: [cell, --config, /etc/cellmesh/cell.yaml, --name, cell-2, --advertise, "http://cell-2:7400"]
    ports: ["127.0.0.1:7401:7400"]
  cell-3:
    <<: *cell
    hostname: cell-3
    command: [cell, --config, /etc/cellmesh/cell.yaml, --name, cell-3, --advertise, "http://cell-3:7400"]
    ports: ["127.0.0.1:7402:7400"]

networks:
  # etcd asks for no login here, so only the cells may reach it.
  store: {internal: true}

volumes:
  etcd-1:
  etcd-2:
  etcd-3:
  root:
  home:
  blobs:
  services:
  scratch:
