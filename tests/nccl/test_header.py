"""The collective table against nccl.h."""

import ctypes
from dataclasses import replace

import pytest

from hva.drivers.collective import table
from support.headers import Declarations, Header, compare

# Only RCCL has it.
RCCL_ONLY = {"ncclAllToAll"}


@pytest.fixture
def header(nccl_library, tmp_path):
    """Of the CUDA toolkit's headers, nccl.h takes only the handles of streams and events."""
    (tmp_path / "cuda_runtime.h").write_text("typedef void *cudaStream_t, *cudaEvent_t;")
    (tmp_path / "cuda_fp16.h").touch()
    return Header(["nccl.h"], flags=["-I", nccl_library.parent.parent / "include", "-I", tmp_path])


def test_prototypes_constants_and_layouts_are_the_headers(header):
    ours = Declarations(list(table.ENTRIES), [table.ncclUniqueId], list(table.CONSTANTS.items()))
    assert {(each.name, each.aspect) for each in compare(ours, header)} == {(name, "symbol") for name in RCCL_ONLY}


def test_a_count_that_is_too_narrow_would_be_seen(header):
    entry = next(each for each in table.ENTRIES if each.symbol == "ncclAllGather")
    narrow = replace(entry, args=tuple(ctypes.c_int if each is ctypes.c_size_t else each for each in entry.args))
    assert [each.aspect for each in compare(Declarations([narrow]), header)] == ["argument 3"]
