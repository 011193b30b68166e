"""The rules alone. Each test scripts what the experiments see; the host's state comes from the real host checks."""

import pytest

from hva.agent.catalogue import load_builtin
from hva.diagnose.case import EXPERIMENTS, Case, End, Question, observation_of
from hva.diagnose.ofi_rules import ALL_RULES
from hva.diagnose.reasoning import next_step
from hva.diagnose.rules import BACK
from hva.diagnose.table import causes_by_code, finding
from hva.kit.experiments import EXPERIMENT_BODIES
from hva.model.diagnosis import Observation
from hva.model.parts import Part
from hva.model.result import Result
from hva.model.spec import CheckSpec
from hva.model.topology import Gid
from support.host import bridges, config_space, healthy, judge

ROUTED = Gid(index=3, value="0000:0000:0000:0000:0000:ffff:0a00:0001", type="RoCE v2")
V1 = Gid(index=2, value=ROUTED.value, type="IB/RoCE v1")
LINK_LOCAL = Gid(index=1, value="fe80:0000:0000:0000:0000:0000:0000:0001", type="RoCE v2")
PATH = "node1/mlx5_0 <-> node2/mlx5_0"
NIC, PAIR, PEERS, DIRECT = {"nic"}, {"nic", "path"}, {"gpu", "peers"}, {"gpu", "nic", "gpudirect"}
RETRIES = Result("fail", "a write ended badly", failed_by="comparison", call="RDMA_WRITE", error="RETRY_EXC_ERR")
WRONG_DATA = Result("fail", "4 bytes differ", failed_by="comparison")
TIMEOUT = Result("fail", "timeout after 30 s", synth="timeout", call="hipStreamSynchronize")
DEAD = {"transfer": "loses all", "other GID": "fails", "default class": "untried"}


def refusal(call, error):
    return Result("fail", f"{call}() failed with {error}", failed_by="call", call=call, error=error)


def pair(first=ROUTED, second=ROUTED, nic="mlx5_0"):
    return [End("node1", "mlx5_0", gid=first), End("node2", nic, gid=second)]


def diagnosed(uses, failure, seen=(), ends=None, state=(), category="some/family"):
    """`seen` is by experiment, or by (experiment, end). All else works. Returns the conclusion and the case."""
    ends = ends or (pair() if "path" in uses else [End("node1", "mlx5_0", "0", api="hip")])
    case, seen = Case(CheckSpec(id="a_check", category=category), frozenset(uses), [failure], ends), dict(seen)
    while isinstance(step := next_step(case), Question):
        answer = seen.get(step) or seen.get(step.experiment, "works")
        case.observations[step] = Observation(answer, "details", findings=state) if isinstance(answer, str) else answer
    return step, case


def named(*arguments, **options):
    found = diagnosed(*arguments, **options)[0].finding
    return found.part, found.cause


def test_each_rule_names_a_cause_and_experiments_that_exist():
    load_builtin()
    assert EXPERIMENT_BODIES.keys() == EXPERIMENTS.keys()
    for rule in ALL_RULES:
        assert rule.cause in causes_by_code()
        assert {name.removesuffix(BACK) for name in rule.seen} <= EXPERIMENTS.keys()
        assert rule.says.format(here="a", there="b", reason="c", state="d", detail="e", last="f", ticket="g")


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (DEAD, (PATH, "path-dead")),
        ({**DEAD, ("transfer", 1): "works"}, (PATH, "path-one-way")),
        ({**DEAD, ("transfer", 0): "works"}, (PATH, "path-one-way")),
        ({"transfer": "loses large"}, (PATH, "path-mtu")),
        ({"transfer": "erratic"}, (PATH, "packet-loss")),
        ({"MTU": "differs"}, (PATH, "mtu-mismatch")),
        ({**DEAD, "MTU": "differs"}, (PATH, "path-dead")),
        ({"transfer": "corrupts"}, (PATH, "path-corrupts-data")),
        ({**DEAD, "transfer": "unroutable"}, (PATH, "address-unresolved")),
        ({**DEAD, "default class": "works", "other GID": "works"}, (PATH, "traffic-class-dropped")),
        ({**DEAD, "other GID": "works"}, (PATH, "gid-unreachable")),
        ({"retransmission": "fails"}, (PATH, "packet-loss")),
        ({"retransmission": "loses many"}, (PATH, "packet-loss")),
        ({**DEAD, ("port", 1): "flapped"}, ("node2/mlx5_0", "link-flap")),
        ({"transfer": "erratic", ("port", 0): "flapped"}, ("node1/mlx5_0", "link-flap")),
        ({**DEAD, ("port", 1): "down"}, ("node2/mlx5_0", "port-down")),
        ({**DEAD, ("port", 1): "lost its GID"}, ("node2/mlx5_0", "gid-index-drift")),
        ({**DEAD, ("loopback", 1): "fails"}, ("node2/mlx5_0", "nic-broken")),
    ],
)
def test_one_completion_status_has_as_many_causes_as_the_experiments_have_outcomes(seen, expected):
    assert named(PAIR, RETRIES, seen) == expected


@pytest.mark.parametrize(
    ("gids", "cause"),
    [
        ((V1, V1), "gid-roce-v1"),
        ((LINK_LOCAL, LINK_LOCAL), "gid-link-local"),
        ((ROUTED, LINK_LOCAL), "gid-family-mismatch"),
    ],
)
def test_where_another_gid_works_the_kind_of_the_chosen_one_is_the_cause(gids, cause):
    assert named(PAIR, RETRIES, {**DEAD, "other GID": "works"}, pair(*gids)) == (PATH, cause)


@pytest.mark.parametrize(("nic", "cause"), [("mlx5_1", "rails-not-routed"), ("mlx5_0", "address-unresolved")])
def test_only_nics_of_different_rails_are_suspected_of_lacking_a_route(nic, cause):
    ports = {("port", end): Observation("works", subnet=f"10.0.{end}.0/24") for end in (0, 1)}
    seen = {**DEAD, "transfer": "unroutable", **ports}
    expected = (f"node1/mlx5_0 <-> node2/{nic}", cause)
    assert named(PAIR, refusal("ibv_modify_qp", "ETIMEDOUT"), seen, pair(nic=nic)) == expected


def test_only_a_path_that_carries_nothing_is_dead():
    assert diagnosed(PAIR, RETRIES, DEAD)[0].rule.kills == "path"
    for seen in ({"transfer": "loses large"}, {"transfer": "erratic"}, {**DEAD, ("transfer", 1): "works"}):
        assert diagnosed(PAIR, RETRIES, seen)[0].rule.kills is None


def test_a_failure_that_loss_cannot_explain_is_not_blamed_on_a_lossy_path():
    assert named(PAIR, refusal("ibv_create_qp", "EINVAL"), {"transfer": "loses large"}) == (PATH, "unknown")


def test_an_unknown_cause_lists_only_what_was_tried_and_worked():
    summary = diagnosed(PAIR, RETRIES, {("loopback", 1): "refused"})[0].finding.summary
    ruled_out, _, rest = summary.partition("; also seen")
    assert ruled_out.startswith("the cause is unknown; ruled out: a port that is down; a path that drops")
    assert "a NIC that moves no data" not in ruled_out
    assert rest == " in loopback: details"


def test_no_experiment_is_run_once_the_state_and_the_errno_say_enough():
    state = (finding("memlock-low", Part("host", "node1"), "the limit is low", severity="warning"),)
    conclusion, case = diagnosed(NIC, refusal("ibv_reg_mr", "ENOMEM"), state=state)
    assert (conclusion.finding.part, conclusion.finding.cause, conclusion.finding.severity) == (
        "node1",
        "memlock-low",
        "error",
    )
    assert list(case.observations) == [("NIC state", 0)]
    assert named(NIC, refusal("ibv_reg_mr", "ENOMEM"))[1] == "unknown"


@pytest.fixture(scope="module")
def nodes():
    """What the host checks find on a node with ACS, and on one with a translating IOMMU."""
    acs, iommu = healthy(), healthy()
    for bridge in bridges(acs):
        acs.put(bridge, config=config_space(0x1D))
    for gpu in iommu.gpus:
        iommu.put(f"{gpu.folder}/iommu_group", type="DMA-FQ")
    end = End(acs.facts().name, "mlx5_0", acs.gpus[0].bdf, api="hip")
    return end, {"acs-redirect": tuple(judge(acs).findings), "iommu-translating": tuple(judge(iommu).findings)}


@pytest.mark.parametrize("cause", ["acs-redirect", "iommu-translating"])
@pytest.mark.parametrize(
    ("uses", "failure", "seen"),
    [
        (PEERS, TIMEOUT, {"peer copy": "hangs"}),
        (PEERS, WRONG_DATA, {"peer copy": "corrupts"}),
        (DIRECT, Result("fail", failed_by="comparison", error="LOC_PROT_ERR"), {"GPU memory": "fails"}),
    ],
)
def test_a_risk_in_the_state_becomes_the_likely_cause_only_when_its_path_fails(nodes, cause, uses, failure, seen):
    end, states = nodes
    found = diagnosed(uses, failure, seen, [end], states[cause])[0].finding
    assert (*found.parts, found.cause, found.evidence, found.severity) == (end.gpu_part, cause, "hypothesis", "error")
    assert named(uses, failure, {}, [end], states[cause])[1] == "unknown"


def test_another_gpus_state_explains_nothing():
    state = (finding("gpu-off-bus", Part("gpu", "node1", "0000:2b:00.0"), "it is gone"),)
    for address, cause in (("0000:1b:00.0", "unknown"), ("0000:2b:00.3", "gpu-off-bus")):
        assert named({"gpu"}, TIMEOUT, ends=[End("node1", gpu=address)], state=state)[1] == cause


@pytest.mark.parametrize(("api", "cause"), [("cuda", "nvidia-peermem-missing"), ("hip", "amd-peermem-missing")])
def test_gpu_memory_that_cannot_be_registered_names_the_vendors_module(api, cause):
    ends = [End("node1", "mlx5_0", "0", api=api)]
    found = named(DIRECT, refusal("ibv_reg_mr", "EFAULT"), {"GPU memory": "refused"}, ends)
    assert found == ("node1/mlx5_0 + GPU 0", cause)


@pytest.mark.parametrize(
    ("failure", "seen", "cause"),
    [
        (TIMEOUT, {"copy": "hangs"}, "gpu-hung"),
        (TIMEOUT, {"kernel": "hangs"}, "gpu-hung"),
        (WRONG_DATA, {"copy": "corrupts"}, "gpu-corrupts-data"),
        (refusal("cuMemAlloc_v2", "CUDA_ERROR_OUT_OF_MEMORY"), {"copy": "refused"}, "gpu-memory-full"),
        (refusal("cuMemAlloc_v2", "CUDA_ERROR_OUT_OF_MEMORY"), {}, "unknown"),
        (refusal("cuMemAlloc_v2", "CUDA_ERROR_UNKNOWN"), {"copy": "refused"}, "gpu-unusable"),
        (refusal("hipModuleLoadData", "hipErrorNoBinaryForGpu"), {"kernel": "refused"}, "gpu-kernels-fail"),
        (refusal("cuStreamSynchronize", "CUDA_ERROR_ECC_UNCORRECTABLE"), {}, "gpu-uncorrectable-errors"),
    ],
)
def test_a_gpus_failure_is_narrowed_down_by_simpler_work(failure, seen, cause):
    assert named({"gpu"}, failure, seen) == ("node1/GPU 0", cause)


def test_a_wrong_product_blames_the_gpu_even_if_simpler_work_is_right():
    assert named({"gpu"}, WRONG_DATA, category="gpu/tensor") == ("node1/GPU 0", "gpu-corrupts-data")


def test_an_experiment_that_hva_itself_could_not_carry_out_is_no_evidence():
    for result in (Result("na"), Result("fail", synth="missing"), Result("fail", failed_by="exception")):
        assert observation_of(result).seen == "untried"


def test_the_words_of_a_reason_decide_nothing():
    reason = "no usable GID on a; b is RoCE and c is InfiniBand; RETRY_EXC_ERR; ECC_UNCORRECTABLE after 3 s"
    failure = Result("fail", reason, failed_by="call", call="ibv_query_port", error="EIO")
    assert named(PAIR, failure, DEAD)[1] == named({"gpu"}, failure)[1] == "unknown"


@pytest.mark.parametrize(
    ("uses", "symptom", "seen", "cause"),
    [
        (NIC, "no-gid", {}, "gid-none"),
        (PAIR, "mixed-link-layers", {}, "mixed-link-layers"),
        ({"gpu"}, "stuck", {"kernel": "hangs"}, "gpu-hung"),
    ],
)
def test_a_symptom_leads_to_its_cause_in_any_words(uses, symptom, seen, cause):
    assert named(uses, Result("fail", "anything", failed_by="comparison", symptom=symptom), seen)[1] == cause


def test_a_finding_keeps_what_its_experiments_ruled_out():
    found = diagnosed(PAIR, RETRIES, {"transfer": "loses large"})[0].finding
    assert (found.cause, found.ruled_out) == ("path-mtu", ("a port that is down", "a NIC that moves no data"))
