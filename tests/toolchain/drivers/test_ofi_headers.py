"""The libfabric tables against the headers of Debian's 1.17, and of 1.22, the newest that a registry has."""

import re
import subprocess
from dataclasses import replace

import pytest

from hva.drivers.ofi import constants, structs, tables
from support.headers import Header, compare, declarations
from support.toolchain import fetched, program

FILES = [f"rdma/{name}.h" for name in ("fabric", "fi_atomic", "fi_cm", "fi_errno", "fi_ext", "fi_rma", "fi_tagged")]
# Newer than any header that a registry has. It follows fi_ext_efa.h in the source of libfabric 2.
BEYOND_THE_HEADERS = {"fi_efa_feature_ops"}
NEWER_THAN = {
    "1.22": BEYOND_THE_HEADERS,
    "1.17": BEYOND_THE_HEADERS
    | {"fi_mr_dmabuf", "FI_MR_DMABUF"}
    | {f"FI_OPT_{name}" for name in constants.Option.__members__},
}
# The library allocates these, and we declare only their start.
PREFIXES = re.compile(r"fi_ops(_\w+)?|fid_(fabric|domain|ep|nic)|fi_(rx|ep|domain)_attr")
# We give more room than these need, for fields that later releases add.
ROOMY = {"fi_cq_attr", "fi_cntr_attr", "fi_mr_attr", "fi_cq_err_entry"}
TAKE_THOSE = {"slot_cq_open", "slot_cntr_open", "slot_mr_regattr", "slot_cq_readerr"}


def is_deliberate(difference):
    if difference.name in TAKE_THOSE:
        return difference.aspect == "argument 2"
    if difference.aspect == "size" and PREFIXES.fullmatch(difference.name):
        return difference.ours < difference.theirs
    return difference.aspect == "size" and difference.name in ROOMY and difference.ours > difference.theirs


def slot_of(op):
    return f"slot_{op.replace('.', '_')}"


def differences(flags):
    """An inline function is compared with the member of its object's operations, which is what hva calls."""
    members = "".join(
        f"extern __typeof__(*((struct {each.owner.c_name} *)0)->{each.ops}->{each.slot}) {slot_of(op)};"
        for op, each in tables.INLINE.items()
    )
    entries = [
        replace(entry, symbol=slot_of(op)) if op in tables.INLINE else entry
        for op, entry in tables.OFI.entries.items()
        # It is fi_dupinfo(NULL).
        if op != "allocinfo"
    ]
    found = declarations(constants, structs, entries, prefixes=("FI_",))
    return [each for each in compare(found, Header(FILES, flags, members)) if not is_deliberate(each)]


@pytest.mark.parametrize("release", NEWER_THAN)
def test_layouts_constants_and_prototypes_are_the_headers(release):
    found = differences([] if release == "1.17" else ["-I", fetched("libfabric-headers", "include")])
    assert [each for each in found if each.theirs is not None] == []
    assert {each.name for each in found} == NEWER_THAN[release]


def test_each_inline_function_calls_the_operation_that_the_table_gives_it():
    source = Header(FILES).text
    text = subprocess.check_output([program("gcc"), "-E", "-P", "-"], input=source, text=True)
    for op, inline in tables.INLINE.items():
        body = re.search(rf"\b{tables.OFI.entries[op].symbol}\([^{{;]*\{{(.*?)\}}", text, re.DOTALL)[1]
        assert re.search(rf"\b{inline.ops}->{inline.slot}\(", body), op
