"""What hva knows of the libraries' releases."""

import pytest

from hva.drivers.collective.table import make_table
from hva.kit.collective.library import _why_too_old
from hva.model.facts import GpuRuntime, RuntimeGpu


@pytest.mark.parametrize(
    ("arch", "last_without", "first_with"),
    [("gfx942:sramecc+:xnack-", (2, 16, 5), (2, 17, 1)), ("gfx950:sramecc+:xnack-", (2, 22, 3), (2, 26, 6))],
)
def test_rccl_is_older_than_a_gpu_until_its_first_build_for_it(arch, last_without, first_with):
    runtime = GpuRuntime(backend="hip", devices=(RuntimeGpu(name="x", bdf="0000:03:00.0", arch=arch),))
    assert "older than the GPU" in _why_too_old(last_without, runtime)
    assert _why_too_old(first_with, runtime) is None


@pytest.mark.parametrize(("code", "name"), [(6, "ncclRemoteError"), (8, "ncclTimeout"), (9, "ncclResult_t 9")])
def test_an_error_has_its_name(code, name):
    assert name in str(make_table(lambda symbol: None).error("comm_error", code))
