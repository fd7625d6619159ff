"""The last import of the fork server, which waits until the server has no other thread.

Importing the etcd store starts gRPC, whose threads end a moment later. In a child that is forked before
then, no call is ever answered.
"""

import time
from pathlib import Path

_deadline = time.monotonic() + 10
while len(list(Path("/proc/self/task").glob("*"))) > 1 and time.monotonic() < _deadline:
    time.sleep(0.002)
