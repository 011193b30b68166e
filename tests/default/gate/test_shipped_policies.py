"""The catalogue has what existing policies name, and the shipped ones say what AMD publishes."""

from pathlib import Path

import pytest

from hva.agent.catalogue import load_builtin
from hva.gate.authoring import idle_rows
from hva.gate.plan import make_plan
from hva.gate.policy import parse_policy
from hva.kit.check import REGISTRY
from hva.kit.needs import lacks_hardware
from hva.model.environment import Environment, RdmaDevice
from hva.model.facts import RankSlot
from hva.model.settings import Settings
from hva.runner.policy import SHIPPED, platform_policy
from support.compatibility import POLICY_IDS
from support.rocm import POLICIES, RELEASES, failures_of, run_as

PLATFORMS = THOR, IONIC, MI450 = "mi350_thor", "mi350_ionic", "mi450_ionic"
SLOTS = [RankSlot(rank=rank, host=str(rank), worker_index=0) for rank in (0, 1)]
EXPORTS = ["hsa_amd_portable_export_dmabuf", "hsa_amd_portable_export_dmabuf_v2", "hipMemGetHandleForAddressRange"]
SYMBOLS = [*EXPORTS, "ibv_reg_dmabuf_mr", "hipStreamWaitValue64", "libionic"]


def ids(prefix="", suffix=""):
    return {name for name in POLICY_IDS if name.startswith(prefix) and name.endswith(suffix)}


DMABUFS = ids("vat_hipalloc") - ids(suffix="regmr")
UNEXPORTED = {name for name in DMABUFS if "__host_" in name or "__managed__" in name}
RESETS = {"vat_rc_qp_reset_recovery", "vat_rc_qp_reset_recovery_loopback"}
OPEN_BUGS = {"Launch_Cooperative_AfterQueueReclaim", "Ipc_Export_PeerImports_MultiProcess"}
GROWTH = "growing_reservations_are_usable_at_once"
NOWHERE = {"Hdp_Flush_Ordering", "Texture_Object_Lifecycle", "vat_ece_negotiation"}
NOT_WITH_IONIC = NOWHERE | {"vat_async_event_monitor", "MallocManaged_Access"}
# On eight GPUs and ROCm 10.0, with every symbol. The rest must pass.
PUBLISHED = {
    THOR: {"known_failure": OPEN_BUGS, "na": NOWHERE | ids("vat_ionic_")},
    IONIC: {"known_failure": OPEN_BUGS | RESETS, "na": NOT_WITH_IONIC},
    MI450: {
        "known_failure": OPEN_BUGS | RESETS,
        "na": NOT_WITH_IONIC
        | {"vat_ud_qp_lifecycle", "vat_ud_grh_handling", "vat_2node_ud_recovery_protocol", "vat_srq_lifecycle"}
        | {"vat_rdma_read", "vat_gpu_read_flush_after_recv", "vat_atomic_fetch_add"}
        | {"vat_gpu_nic_coherence_streamwait_cross_nic"},
    },
}


@pytest.fixture(scope="module")
def specs():
    load_builtin()
    return [each.spec for each in REGISTRY.values() if each.body.function.__module__.startswith("hva.checks.")]


def shipped(platform):
    return parse_policy((SHIPPED / f"{platform}.csv").read_bytes(), platform)


def plan(specs, policy, rocm="10.0.0", gpus=8, symbols=SYMBOLS, unmet=None, nic=None):
    environment = Environment(vendor=nic, rocm_version=rocm, gpu_count=gpus, symbols=dict.fromkeys(symbols, True))
    lacks = {(spec.id, slot): unmet for spec in specs for slot in SLOTS} if unmet else {}
    return make_plan(specs, policy, dict.fromkeys(SLOTS, environment), lacks, Settings())


def decisions(specs, platform, **machine):
    made = plan([spec for spec in specs if not spec.synthetic], shipped(platform), **machine)
    return {step.spec.id: step.decisions[SLOTS[0]] for step in made.steps}


def classed(found, check_class):
    return {name for name, decision in found.items() if decision.check_class == check_class and name in POLICY_IDS}


def test_each_id_has_its_category_and_ranks(specs):
    assert len(POLICY_IDS) == 148
    assert {
        spec.id: (spec.category_on("hip"), 1 + (spec.group == "pair")) for spec in specs if spec.id in POLICY_IDS
    } == POLICY_IDS


def test_the_listing_has_every_id(hva):
    assert set(hva("--list").stdout.split()) >= set(POLICY_IDS)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_all_must_pass_but_what_amd_sets_aside(specs, platform):
    found = decisions(specs, platform)
    assert set(found) == {spec.id for spec in specs if not spec.synthetic}
    for check_class, names in {"skip": UNEXPORTED, **PUBLISHED[platform]}.items():
        assert classed(found, check_class) == names
    assert all(found[spec.id].runs for spec in specs if spec.id not in POLICY_IDS and spec.parts == ("gpu",))
    assert "We have not run it" in (SHIPPED / f"{platform}.csv").read_text()


@pytest.mark.parametrize("platform", PLATFORMS)
def test_an_unmet_need_fails_only_the_checks_that_amd_demands(specs, platform):
    found = decisions(specs, platform, unmet=lacks_hardware("not here"))
    demanded = set(POLICY_IDS) - ids("syn") - UNEXPORTED - PUBLISHED[platform]["na"]
    demanded -= {
        THOR: ids("Vmm_Fabric_") | {"vat_atomic_fetch_add"},
        IONIC: ids("Vmm_Fabric_") | {"vat_srq_lifecycle", "vat_ionic_gda_enable"},
        MI450: ids("Ipc_Export_") | ids("Vmm_Reclaim_") | OPEN_BUGS | {"vat_ionic_gda_enable"},
    }[platform]
    assert {name for name, decision in found.items() if decision.unmet_fails} == demanded


@pytest.mark.parametrize("platform", PLATFORMS)
def test_without_an_export_the_dmabuf_checks_are_skipped(specs, platform):
    found = decisions(specs, platform, symbols=set(SYMBOLS) - set(EXPORTS))
    expected = DMABUFS | ids("vat_gpu_") | ids("vat_vmm_")
    assert classed(found, "skip") == expected - PUBLISHED[platform]["na"]


@pytest.mark.parametrize(
    ("name", "by_release"),
    [
        ("LaunchKernelEx_ClusterAttrs", {"6.4.4": "skip", "7.0.0": "must_pass"}),
        ("PointerGetAttributes_DeviceVsHost", {"7.12.0": "known_failure", "7.13.0": "must_pass"}),
        ("Vmm_Map_NoDeadlock_KernelInFlight", {"7.13.0": "known_failure", "7.14.0": "must_pass"}),
        ("Launch_Cooperative_AfterQueueReclaim", {"7.0.2": "must_pass", "10.1.0": "must_pass"}),
        ("Vmm_PosixFd_Export_Import", {"7.13.0": "must_pass", "7.14.0": "known_failure", "10.0.0": "must_pass"}),
        (GROWTH, {"6.4.4": "must_pass", "7.0.0": "known_failure", "7.2.4": "known_failure", "7.14.0": "must_pass"}),
        ("StreamGetId_Stable", {"7.0.2": "skip", "7.1.0": "must_pass"}),
        ("Vmm_GPUDirectRdmaVmm_Attribute", {"7.12.0": "skip", "7.13.0": "must_pass"}),
        ("Ce_BatchCopy_Ordered", {"7.2.0": "skip", "7.12.0": "must_pass"}),
        ("Vmm_Fabric_Export_Import", {"7.13.0": "skip", "7.14.0": "must_pass"}),
        ("Ipc_Export_PeerImports_MultiProcess", {"7.1.1": "must_pass", "7.2.0": "known_failure"}),
        ("Vmm_Reclaim_Cycles_InProcess", {"7.12.0": "known_failure", "7.14.0": "must_pass"}),
        ("Vmm_Reclaim_Cycles_CrossProcess", {"7.12.0": "known_failure", "7.14.1": "skip", "7.15.0": "must_pass"}),
    ],
)
def test_a_class_follows_the_release(specs, name, by_release):
    assert {rocm: decisions(specs, IONIC, rocm=rocm)[name].check_class for rocm in by_release} == by_release


@pytest.mark.parametrize("platform", POLICIES)
def test_every_row_counts_and_every_check_has_one(specs, platform):
    policy = shipped(platform)
    assert idle_rows(policy, [spec.id for spec in specs]) == []
    assert all(policy.rows_for(spec.id) for spec in specs)


@pytest.mark.parametrize("rocm", RELEASES)
def test_a_bug_of_rocm_is_expected_whatever_the_gpu_and_the_nic(specs, rocm):
    of_gpus = [spec for spec in specs if spec.category.startswith("gpu/")]
    known = [
        {name: each.row.expected for name, each in found.items() if each.check_class == "known_failure"}
        for found in (decisions(of_gpus, platform, rocm=rocm) for platform in POLICIES)
    ]
    assert known[0].keys() >= RELEASES[rocm]
    assert all(each == known[0] for each in known)


@pytest.mark.parametrize(("rocm", "checks"), [("7.2.4", "PointerGet*"), ("7.14.0", "Vmm_PosixFd_*")])
def test_known_bugs_fail_the_gate_unless_allowed_and_blame_no_part(hva, rocm, checks):
    run = run_as(hva, rocm, "mi300", "--filter", checks)
    assert failures_of(run) == RELEASES[rocm] & run.checks.keys() != set()
    assert (run.code, run.report["findings"]) == (1, [])
    assert "; only known bugs failed (ROCM-" in run.lines[-1]
    assert run_as(hva, rocm, "mi300", "--filter", checks, "--allow-known-failures").code == 0


def test_a_bug_in_a_release_that_has_its_fix_is_never_allowed(hva):
    run = run_as(hva, "7.13.0,range-query-crash", "mi300", "--filter", "PointerGet*", "--allow-known-failures")
    assert (run.code, run.checks["PointerGetAttributes_DeviceVsHost"]["class"]) == (1, "must_pass")


@pytest.mark.parametrize("platform", ["mi300", "mi350"])
def test_a_policy_for_any_nic_demands_nothing_that_the_host_lacks_and_says_why(specs, platform):
    found = decisions(specs, platform, rocm="7.2.0", unmet=lacks_hardware("not here"), nic="connectx")
    assert {(each.unmet.reason, each.unmet_fails, each.row.reason) for each in found.values()} == {
        ("not here", False, "")
    }


@pytest.mark.parametrize(("nic", "classes"), [("ionic", "known_failure na"), ("connectx", "must_pass must_pass")])
def test_a_policy_for_any_nic_waives_a_nics_bugs_only_on_that_nic(specs, nic, classes):
    found = decisions(specs, "mi300", nic=nic)
    assert [found[name].check_class for name in (min(RESETS), "vat_async_event_monitor")] == classes.split()


@pytest.mark.parametrize(
    ("gpu", "nic", "sites", "chosen"),
    [
        *(("mi300", nic, "", "mi300") for nic in ("connectx", "thor", "ionic", "another", None)),
        *(("mi350", nic, "", "mi350") for nic in ("connectx", "another", None)),
        ("mi350", "thor", "", "mi350_thor"),
        ("mi300", "connectx", "mi300_connectx connectx", "site's mi300_connectx"),
        ("mi300", "connectx", "connectx", "site's connectx"),
        ("mi300", None, "mi300", "site's mi300"),
        # It was written for hosts with no NIC, and may have no row for one.
        ("mi300", "connectx", "mi300", "mi300"),
        ("h100", "connectx", "h100", None),
    ],
)
def test_the_most_specific_policy_is_chosen(tmp_path, monkeypatch, gpu, nic, sites, chosen):
    monkeypatch.setenv("HVA_POLICY_DIR", str(tmp_path))
    for name in sites.split():
        (tmp_path / f"{name}.csv").write_text("*,MUST_PASS")
    devices = (RdmaDevice(device="nic0"),) if nic else ()
    environment = Environment(gpu_model=gpu, vendor=None if nic == "another" else nic, rdma_devices=devices)
    policy = platform_policy(environment, Settings())
    assert (policy and "site's " * policy.path.startswith(str(tmp_path)) + Path(policy.path).stem) == chosen
    assert platform_policy(environment, Settings(no_policy=True)) is None


def test_of_the_files_among_the_shipped_only_ours_for_a_gpu_alone_serve_any_nic(tmp_path, monkeypatch):
    """In the bundle, a site puts its files in that very folder."""
    ours = {file.stem for file in SHIPPED.glob("mi*.csv") if "_" not in file.stem}
    monkeypatch.setattr("hva.runner.policy.SHIPPED", tmp_path)
    served = set()
    for gpu in *ours, "h100":
        (tmp_path / f"{gpu}.csv").write_text("*,MUST_PASS")
        if platform_policy(Environment(gpu_model=gpu, rdma_devices=(RdmaDevice(device="nic0"),)), Settings()):
            served.add(gpu)
    assert served == ours


def test_the_exchanges_among_four_gpus_are_skipped_on_fewer(specs):
    assert classed(decisions(specs, THOR, gpus=2), "skip") == UNEXPORTED | ids("Ipc_Export_")


def test_a_policy_of_the_old_ids_runs_them_and_says_what_it_leaves_out(specs):
    made = plan(specs, parse_policy("".join(f"{name},MUST_PASS\n" for name in POLICY_IDS).encode(), "old.csv"))
    assert {step.spec.id for step in made.steps if step.slots} == set(POLICY_IDS)
    assert "every_bit_survives_moving_inversions" in made.unlisted
    assert f"{len(specs) - 148} check(s) not in the policy" in made.notes[-1]
