"""The store in an etcd cluster, through the API of etcd 3.4."""

import os

# gRPC reads these when it is first imported. Its log repeats, on stderr, what our errors say. Its fork
# handlers stall or crash a process whose other threads are in a call, and no child of ours uses gRPC.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
