"""`python -m tests.limits.capped ARGUMENT...` is pytest with caps on processor time and address space."""

import resource
import sys

import pytest

CPU_SECONDS = 90
ADDRESS_SPACE = 1536 * 1024 * 1024

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    sys.exit(pytest.main(sys.argv[1:]))
