"""The names that `hva gaps` takes for real, against the vendors' headers."""

import runpy

from hva.gaps import names
from support.cli import ROOT


def test_the_shipped_list_is_what_the_headers_declare():
    script = runpy.run_path(str(ROOT / "scripts/declared_calls.py"))
    assert names.DECLARED_FILE.read_text().split() == script["declared"](), "run scripts/declared_calls.py"


def test_it_has_functions_of_each_api_and_no_type():
    assert {"cuMemMap", "cudaFree", "hipMalloc", "hsa_init", "ibv_post_send", "rdma_connect"} <= names.declared()
    assert not {"cudaDeviceProp", "hipError_t", "ibv_wc_opcode", "ibv_qp", "hsa_status_t"} & names.declared()


def test_each_call_that_stands_for_another_exists():
    assert {*names._DRIVER_CALLS.values(), *names._HIP_TWINS.values()} - {None} <= names.declared()
