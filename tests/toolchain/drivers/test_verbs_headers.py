"""The verbs tables against rdma-core's headers, in a release that has every call."""

import ctypes
import subprocess
from dataclasses import replace

import pytest

from hva.drivers.verbs import constants, structs, tables
from support.headers import Header, compare, declarations
from support.toolchain import fetched, program

FILES = ["infiniband/verbs.h", "infiniband/mlx5dv.h", "infiniband/ionic_dv.h", "rdma/rdma_cma.h"]
TABLES = {
    "libibverbs.so.1": tables.VERBS,
    "librdmacm.so.1": tables.CM,
    "libmlx5.so.1": tables.MLX5,
    "libionic.so.1": tables.IONIC,
}
# Called through `ibv_context.ops`, so they are compared with its members.
INLINE = {"post_send", "post_recv", "post_srq_recv", "poll_cq", "req_notify_cq"}
# Called through `verbs_context`, whose end is `ExtendedOps`. That has a test of its own.
EXTENDED = {"alloc_parent_domain"}
# Only AMD's own build of libionic has it, and no registry has that.
UNPUBLISHED = {"ionic_dv_qp_set_gda"}
# The library allocates these, and we declare only their start.
PREFIXES = {"ibv_device", "ibv_context", "ibv_qp", "ibv_comp_channel", "rdma_cm_event", "rdma_cm_event.param"}
# We give more room than these need: for fields that later releases add, and for an old layout that is opaque.
ROOMY = {("mlx5dv_query_device", "argument 2"), ("ibv_query_port", "argument 3")}


def is_deliberate(difference):
    if difference.name in PREFIXES and difference.aspect == "size":
        return difference.ours < difference.theirs
    if difference.name == "mlx5dv_context":
        return difference.ours > difference.theirs
    return (difference.name, difference.aspect) in ROOMY or difference.name in {*UNPUBLISHED, "ExtendedOps"}


def test_layouts_constants_and_prototypes_are_the_headers():
    members = "".join(f"extern __typeof__(*((struct ibv_context_ops *)0)->{op}) ops_{op};" for op in INLINE)
    members += "".join(f"extern __typeof__(*((struct verbs_context *)0)->{op}) ops_{op};" for op in EXTENDED)
    header = Header(FILES, flags=["-I", fetched("rdma-core", "include")], extra=members)
    entries = [
        replace(entry, symbol=f"ops_{op}") if op in INLINE | EXTENDED else entry
        for table in TABLES.values()
        for op, entry in table.entries.items()
    ]
    found = declarations(constants, structs, entries, prefixes=("IBV_", "RDMA_", "MLX5DV_"))
    assert [difference for difference in compare(found, header) if not is_deliberate(difference)] == []


@pytest.mark.parametrize("member", ["alloc_parent_domain", "sz"])
def test_an_extended_operation_lies_as_far_before_the_context_as_in_the_header(member):
    distance = ctypes.sizeof(structs.ExtendedOps) - getattr(structs.ExtendedOps, member).offset
    theirs = f"offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {member})"
    source = f'#include <infiniband/verbs.h>\n_Static_assert({theirs} == {distance}, "");'
    command = [program("gcc"), "-fsyntax-only", "-I", fetched("rdma-core", "include"), "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("name", TABLES)
def test_every_symbol_is_in_the_real_library(name):
    library = ctypes.CDLL(str(fetched("rdma-core", f"lib/{name}")))
    entries = TABLES[name].entries
    assert {
        op for op, entry in entries.items() if not hasattr(library, entry.symbol)
    } <= INLINE | EXTENDED | UNPUBLISHED
