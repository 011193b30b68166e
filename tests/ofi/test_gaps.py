"""The calls of libfabric that `hva gaps` knows, and those of aws-ofi-nccl against what the checks really make."""

import json
import re
import subprocess
from pathlib import Path

from hva.gaps.libfabric import FUNCTIONS
from hva.gaps.proposals import propose
from hva.gaps.scan import CallSite
from support.efa import live
from support.rails import cray_ex, one_efa
from support.toolchain import program

# What `hva gaps --kind ofi` finds in aws-ofi-nccl at 2daf7d30.
PLUGIN_CALLS = """
    fi_allocinfo fi_av_insert fi_av_open fi_close fi_cq_open fi_cq_read fi_cq_readerr fi_cq_readfrom fi_cq_strerror
    fi_domain fi_dupinfo fi_enable fi_endpoint fi_ep_bind fi_fabric fi_freeinfo fi_getinfo fi_getname fi_getopt
    fi_mr_bind fi_mr_desc fi_mr_enable fi_mr_key fi_mr_regattr fi_open_ops fi_read fi_recv fi_recvmsg fi_send
    fi_sendmsg fi_setopt fi_strerror fi_trecv fi_tsend fi_version fi_write fi_writedata fi_writemsg
    fi_efa_feature_ops.query fi_efa_ops_gda.cntr_open_ext fi_efa_ops_gda.get_mr_lkey fi_efa_ops_gda.query_addr
    fi_efa_ops_gda.query_cq fi_efa_ops_gda.query_qp_wqs
""".split()  # noqa: SIM905
# These hand EFA's queues to a kernel that posts to them itself. Only a kernel with the device's own request formats
# could show their answers to be right.
FOR_KERNELS = {name for name in PLUGIN_CALLS if name.startswith("fi_efa_ops_gda.")}
# What it finds besides in NVSHMEM at 2d7d25f.
NVSHMEM_CALLS = """
    fi_atomicmsg fi_cntr_open fi_cntr_read fi_cntr_readerr fi_cntr_wait fi_compare_atomicmsg fi_fetch_atomicmsg
    fi_mr_reg fi_readmsg
""".split()  # noqa: SIM905


def test_the_checks_make_each_call_of_the_plugin_and_nvshmem_but_the_listed_ones(hva):
    recorded = {}
    for tree, checks in (one_efa(), "ofi_*"), (cray_ex(), "ofi_tagged_message_arrives_intact"):
        run = hva("-n", 2, "--filter", checks, "--max-bytes", "16KiB", env=live(tree, hva.folder))
        assert run.code == 0, run
        for name in run.with_status("pass"):
            recorded.setdefault(name, set()).update(run.checks[name]["calls"])
    items = propose("", [CallSite(name, "plugin.cpp") for name in PLUGIN_CALLS + NVSHMEM_CALLS], recorded).items
    assert {item.call for item in items if item.status != "COVERED"} == FOR_KERNELS


def test_a_report_covers_a_call_and_new_writes_no_skeleton_for_one(hva, tcp):
    assert hva("-n", 2, "--filter", "ofi_tagged_message_arrives_intact", env=tcp).code == 0
    hva.write("plugin.cpp", "void f() { fi_tsend(ep); fi_atomic(ep); ibv_reg_mr(pd); }")
    assert hva("gaps", "plugin.cpp", "--kind", "ofi", "--from-report", "report.json").code == 0
    items = json.loads((hva.folder / "proposed_tests.json").read_text())["items"]
    assert {item["call"]: item["status"] for item in items} == {"fi_tsend": "COVERED", "fi_atomic": "PROPOSE"}
    run = hva("new", "fi_atomic_works", "--category", "ofi/site", "--from", "proposed_tests.json")
    assert (run.code, "no public fixture" in run.stderr) == (2, True), run


def test_it_knows_each_function_of_the_headers_and_no_type_or_macro(tmp_path):
    headers = ["fabric.h", *(path.name for path in Path("/usr/include/rdma").glob("fi_*.h"))]
    source = tmp_path / "all.c"
    source.write_text("#include <stdio.h>\n" + "".join(f"#include <rdma/{name}>\n" for name in headers))
    command = [program("gcc"), "-fsyntax-only", "-aux-info", tmp_path / "prototypes", source]
    subprocess.run(command, check=True)
    declared = set(re.findall(r"rdma/\w+\.h:.*?\*/ [^(]*?\b(fi_\w+) \(", (tmp_path / "prototypes").read_text()))
    assert "fi_tsend" in declared
    assert declared <= FUNCTIONS
    text = "".join(Path("/usr/include/rdma", name).read_text() for name in headers)
    assert FUNCTIONS & set(re.findall(r"(?:struct|enum|union|#define) (fi_\w+)", text)) <= declared
