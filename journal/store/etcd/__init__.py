"""The store in an etcd cluster, through the API of etcd 3.4."""

import os
import sys

_FORK_HANDLERS = "GRPC_ENABLE_FORK_SUPPORT"

# gRPC's fork handlers stall or crash a process whose other threads are in a call. Their only switch is a
# variable that gRPC reads when it starts. A program that has loaded gRPC, or set the variable, has chosen.
if "grpc" not in sys.modules and _FORK_HANDLERS not in os.environ:
    os.environ[_FORK_HANDLERS] = "0"
    try:
        import grpc

        grpc.insecure_channel("localhost").close()  # Starts gRPC. A channel connects only for a call.
    finally:
        del os.environ[_FORK_HANDLERS]
