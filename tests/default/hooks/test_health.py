"""Which failures are the machine's. The reports are made as a run makes them, from results that are made up."""

from datetime import date

import pytest
from msgspec.structs import replace

from hva.diagnose.table import causes_by_code, finding
from hva.drivers.errors import LibraryError
from hva.drivers.library import Library
from hva.gate.policy import Policy, Row
from hva.hooks import health
from hva.hooks.slurm_node import NodeState, reason_for, why_not_resume
from hva.kit.outcomes import result_of
from hva.launch.session import Failure
from hva.model.facts import GpuRuntime, HostFacts, RankSlot, RuntimeGpu
from hva.model.messages import DetectGpus, Job, JudgeNeed, RunCheck
from hva.model.parts import Part
from hva.model.result import Result, origin_of
from hva.model.settings import Config, Settings, Waiver
from hva.model.spec import CheckSpec, Unmet
from hva.runner.jobs import Runs
from hva.runner.report import make_report
from hva.runner.state import Layout
from support.states import planned, with_runs
from support.sysfs import node

FACTS = HostFacts(name="node7", runtime=GpuRuntime(backend="cuda", devices=(RuntimeGpu(name="x", bdf="0000:3b:00.0"),)))
SLOT = RankSlot(rank=0, host="node7", worker_index=0)
SPEC = CheckSpec(id="copies", category="gpu/x", parts=("gpu",), needs=("gpu",))
PASS = Result("pass")


def failed(reason, **more):
    usual = {} if more.keys() & {"synth", "failed_by"} else {"failed_by": "call", "call": "cuMemcpy"}
    return Result("fail", reason, device="GPU 0", **usual | more)


def judged(result, hurried=False):
    return replace(result, origin=origin_of(result, hurried))


def answer(result=None, *, task=None, hurried=False, row=None, unmet=None, stopped=None, spared=None, **more):
    """With a `task`, the result is that of a step before the checks."""
    settings = Settings(allow_known_failures=True, config=Config(expect={"gpus": 8}, waivers=more.get("waivers", ())))
    result = result and (judged(result, hurried) if result.outcome == "fail" else result)
    needs = {("copies", SLOT): unmet} if unmet else {}
    state = planned(Layout(settings, {"node7": FACTS}, [SLOT]), [SPEC], row and Policy([row]), needs)
    if result and not task:
        state = with_runs(state, Runs({SLOT: result}, 1, 0))
    job = Job(SLOT, task or RunCheck("copies"), 1)
    # The worker's own result has no diagnosis yet; only a host check states findings itself.
    raw = result and (result if more.get("stated") else replace(result, findings=()))
    failures = [Failure(job, raw)] if result and result.outcome == "fail" else []
    failures += [Failure(job, judged(each)) for each in more.get("others", ())]
    failures += more.get("before", ())
    return health.health_of(make_report(state, stopped), more.get("facts", FACTS), failures, spared or {})


def missing_library():
    with pytest.raises(LibraryError) as error:
        _ = Library(["libabsent.so"], "HVA_ABSENT").handle
    return result_of(error.value, "")


def explained(cause, summary="so it is"):
    return (finding(cause, Part("gpu", "node7", "0000:3b:00.0"), summary),)


HANG = failed("timeout after 12 s in cuInit", synth="timeout", call="cuInit")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (failed("3 bytes differ", failed_by="comparison"), "GPU 3b:00.0: 3 bytes differ"),
        (HANG, "GPU 3b:00.0: timeout after 12 s in cuInit"),
        (failed("it died of SIGSEGV", synth="crash", call="cuInit"), "GPU 3b:00.0: it died of SIGSEGV"),
        (failed("it survived SIGKILL", synth="timeout", unkillable=True), "GPU 3b:00.0: it survived SIGKILL"),
        (failed("no", findings=explained("gpu-unusable")), "GPU 3b:00.0 gpu-unusable: so it is"),
        (failed("no", findings=explained("unknown")), "GPU 3b:00.0: no"),
        (failed("no OutOfMemory came", failed_by="comparison"), "GPU 3b:00.0: no OutOfMemory came"),
        (failed("wrong; then it died", failed_by="comparison", synth="crash"), "GPU 3b:00.0: wrong; then it died"),
    ],
)
def test_a_fault_of_the_machine_starts_with_its_part(result, message):
    given = answer(result)
    assert (given.state, given.message, given.failed) == ("faulty", message, ("copies",))


@pytest.mark.parametrize(
    "result",
    [
        failed("KeyError: 3", failed_by="exception"),
        failed("the worker died of SIGSEGV", synth="crash"),
        failed("the worker died of SIGKILL in cuInit", synth="crash", signal=9, call="cuInit"),
        failed("timeout after 30 s", synth="timeout"),
        failed("timeout after 30 s in dlopen(libcuda.so.1)", synth="timeout", call="dlopen(libcuda.so.1)"),
        failed("garbage", synth="corrupt"),
        failed("taken", call="cuDevicePrimaryCtxRetain", error="CUDA_ERROR_DEVICE_UNAVAILABLE"),
        missing_library(),
        failed("no room", call="clCreateBuffer", error="CL_MEM_OBJECT_ALLOCATION_FAILURE"),
        failed("no room", call="ibv_create_qp", error="ENOMEM"),
        failed("it does not compile", call="hiprtcCompileProgram", error="COMPILATION"),
        failed("ENOMEM", findings=explained("memlock-low")),
        Result("skip", "this library is too old"),
    ],
)
def test_a_failure_that_may_be_our_own_is_unknown_and_proves_nothing(result):
    given = answer(result)
    assert (given.state, given.passed) == ("unknown", ())


@pytest.mark.parametrize("cause", ["open-files-low", "socket-interface-local", "nccl-file-of-another-machine"])
def test_what_a_job_may_set_otherwise_is_no_fault(cause):
    assert answer(failed("no", findings=explained(cause)), stated=True).state == "unknown"


@pytest.mark.parametrize(("files", "state"), [({}, "unknown"), ({"NCCL_IB_PKEY": "/etc/nccl.conf"}, "faulty")])
def test_a_bad_partition_key_is_a_fault_only_if_the_host_sets_it(files, state):
    facts = replace(FACTS, topology=replace(FACTS.topology, setting_files=files))
    assert answer(failed("no", findings=explained("partition-key-unusable")), facts=facts).state == state


def test_the_causes_that_we_excuse_exist():
    assert {
        *health.CAUSES_OF_THE_ENVIRONMENT,
        *health._VAGUE_CAUSES,
        health._ECHO_OF_A_FAILURE,
    } <= causes_by_code().keys()


@pytest.mark.parametrize("result", [failed("no", findings=explained("gpu-unusable")), PASS])
def test_a_known_failure_is_no_fault_whether_it_fails_or_passes(result):
    assert answer(result, row=Row("copies", "known_failure")).state != "faulty"


@pytest.mark.parametrize(("task", "part"), [(DetectGpus(), "GPU driver"), (JudgeNeed("gpu", True), "GPU 3b:00.0")])
def test_a_hang_that_leaves_no_time_for_any_check_is_a_fault_unless_it_had_too_little_time(task, part):
    given = answer(HANG, task=task, stopped="no time is left")
    assert (given.state, given.message, given.failed) == ("faulty", f"{part}: {HANG.reason}", ("*",))
    assert answer(HANG, task=task, stopped="no time is left", hurried=True).state == "unknown"


def test_checks_that_could_not_start_share_the_excuse_of_their_need():
    bug = failed("KeyError: 3", failed_by="exception")
    unmet = Unmet.from_failure("asking for gpu", judged(bug), of_the_gpu=True)
    assert answer(bug, task=JudgeNeed("gpu"), unmet=unmet).state == "unknown"


def test_only_a_complete_run_that_left_nothing_alone_stands_for_the_whole_level():
    assert answer(PASS).passed == ("copies", "*")
    assert answer(PASS, spared={"other": "busy"}).passed == ("copies",)
    assert (answer(PASS, stopped="no time").state, answer(PASS, stopped="no time").passed) == ("unknown", ())
    assert answer(unmet=Unmet("withheld", "busy")).state == "unknown"


def test_a_hang_in_the_driver_is_not_excused_by_another_whose_words_begin_alike():
    assert answer(HANG, others=[failed("timeout after 12 s", synth="timeout")]).state == "faulty"


@pytest.mark.parametrize("fate", ["mended", "down", "gone"])
def test_a_node_drained_for_a_nic_resumes_only_with_that_nic_active(fate):
    tree = node(gpus=3)
    fault = answer(
        failed("the writes were lost", failed_ports=("mlx5_0", "mlx5_1")),
        facts=replace(FACTS, topology=tree.topology()),
    )
    state = NodeState(frozenset(["DRAIN"]), reason_for(fault, []), gpus_allocated=False)
    if fate == "down":
        tree.port("mlx5_1", state="1: DOWN")
    first, faulty, last = tree.topology().nics
    # The kernel gives its name to the next one.
    nics = (first, replace(last, name="mlx5_1")) if fate == "gone" else (first, faulty, last)
    later = answer(PASS, facts=replace(FACTS, topology=replace(tree.topology(), nics=nics)))
    assert (why_not_resume(state, later) is None) == (fate == "mended")


def test_a_node_drained_for_a_nic_resumes_once_that_is_waived():
    tree = node(gpus=2)
    tree.port("mlx5_1", state="1: DOWN")
    down = finding("port-down", Part("nic", "node7", "mlx5_1"), "it is DOWN")
    result = failed("it is DOWN", findings=(down,), explained_by="findings", duration_ms=1)
    facts = replace(FACTS, topology=tree.topology())
    state = NodeState(frozenset(["DRAIN"]), reason_for(answer(result, facts=facts), []), gpus_allocated=False)
    waiver = Waiver(cause="port-down", part="node7/mlx5_1", reason="RMA", until=date.max)
    later = answer(result, facts=facts, waivers=(waiver,))
    assert (len(state.drained_by), later.state, why_not_resume(state, later)) == (2, "healthy", None)


@pytest.mark.parametrize(("on_the_bus", "state"), [(8, "unknown"), (7, "faulty")])
def test_gpus_that_a_runtime_had_no_time_to_list_are_missed_only_if_the_bus_lacks_them_too(on_the_bus, state):
    runtime = GpuRuntime(problem=Unmet.from_failure("looking for GPUs failed", judged(HANG, True), of_the_gpu=True))
    facts = HostFacts(name="node7", topology=node(gpus=on_the_bus).topology(), runtime=runtime)
    findings = (
        finding("fewer-than-expected", Part("component", "node7", "GPUs"), "8 GPUs are expected, and the host has 0"),
        finding("gpu-runtime-down", Part("host", "node7"), runtime.problem.reason),
    )
    counted = failed(f"node7/GPUs: {findings[0].summary}", failed_by="comparison", findings=findings)
    hurried = Failure(Job(SLOT, DetectGpus(), 1), judged(HANG, True))
    assert answer(counted, stated=True, facts=facts, before=[hurried]).state == state


@pytest.mark.parametrize(("for_us_alone", "state"), [(True, "unknown"), (False, "faulty")])
def test_a_broken_need_is_a_fault_unless_it_is_broken_for_us_alone(for_us_alone, state):
    assert answer(unmet=Unmet("broken", "it does not open", for_us_alone)).state == state


@pytest.mark.parametrize(("in_container", "state"), [(False, "faulty"), (True, "unknown")])
def test_nics_without_libibverbs_are_the_nodes_fault_unless_the_hook_runs_in_a_container(in_container, state):
    found = finding("verbs-library-missing", Part("host", "node7"), "cannot load libibverbs.so.1", "observed")
    result = failed("node7: cannot load libibverbs.so.1", failed_by="comparison", findings=(found,))
    assert answer(result, stated=True, facts=replace(FACTS, in_container=in_container)).state == state
