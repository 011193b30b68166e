"""The checks of libfabric over its verbs provider."""

import os

from support.ofi import IN_HOST_MEMORY
from support.rdma import PAIR

# Without the second, fi_enable gives FI_EINVAL on Soft-RoCE.
OVER_VERBS = {"FI_PROVIDER": "verbs;ofi_rxm", "FI_UNIVERSE_SIZE": "8"}


def test_the_checks_pass_over_verbs(forked):
    flags = (*PAIR, "--filter-category", IN_HOST_MEMORY, "--max-bytes", "64KiB")
    run = forked(*flags, prepare=lambda: os.environ.update(OVER_VERBS))
    assert run.code == 0, run
    assert len(run.with_status("pass")) >= 30, run
    assert all("128_bytes" in name or "flush" in name for name in set(run.checks) - run.with_status("pass")), run
