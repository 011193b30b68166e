"""Failed collectives on made-up hosts, whose workers' answers are scripted."""

from msgspec import msgpack
from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.gate.plan import Decision, Step
from hva.model.collective import Route
from hva.model.diagnosis import Observation
from hva.model.facts import RankSlot
from hva.model.messages import JobResult, RunCheck
from hva.model.parts import Part
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.placement.ranks import place
from hva.runner.diagnosis import Diagnosis
from hva.runner.state import Layout
from support.sysfs import node

FACTS = node(2, "nvidia").facts()
HANG = Result("fail", "it hung", failed_by="comparison", symptom="stuck")
WRONG = Result("fail", "it is wrong", failed_by="comparison")


def collective(name, reach):
    uses = ("gpu", "collective", *{"host": (), "nics": ("nic",), "cluster": ("optional nic",)}[reach])
    group = "all" if reach == "cluster" else "host"
    return CheckSpec(id=name, category=reach, uses=uses, parts=("gpu",), group=group, timeout_s=180, disruptive=True)


class Cluster:
    """A session and its diagnosis. `fails` answers each check's jobs, and `sees` each experiment on its ports."""

    def __init__(self, hosts, fails, sees=lambda name, ports: "works"):
        names = tuple(f"n{number}" for number in range(hosts))
        self.settings, self.gpus = Settings(hosts=names, ranks=2 * hosts, ranks_per_host=2), 2
        places = [place(FACTS, self.settings, rank) for rank in range(2)]
        self.slots = [
            RankSlot(rank=rank, host=names[rank // 2], worker_index=rank % 2, placement=places[rank % 2])
            for rank in range(2 * hosts)
        ]
        layout = Layout(self.settings, {name: replace(FACTS, name=name) for name in names}, self.slots)
        self.diagnosis, self._fails, self._sees = Diagnosis(self, layout), fails, sees
        self.rounds, self.checks = 0, []

    def run_groups(self, groups):
        workers = [(job.slot.host, job.slot.worker_index) for jobs in groups for job in jobs]
        assert len(workers) == len(set(workers))
        self.rounds += bool(groups)
        return [[self._answer(job, jobs) for job in jobs] for jobs in groups]

    def _answer(self, job, jobs):
        if isinstance(job.task, RunCheck):
            self.checks += [job] * (job is jobs[0])
            return JobResult(0, self._fails(job) or Result("pass"))
        ports = [f"{each.slot.host}/{each.slot.placement.hca}" for each in jobs]
        seen = Observation(self._sees(job.task.name, ports), "details", subnet=ports[0][-1])
        return JobResult(0, Result("pass"), msgpack.encode(seen))

    def run(self, spec):
        *_, runs = self.diagnosis.runs_of(Step(spec, dict.fromkeys(self.slots, Decision("must_pass"))))
        return list(runs.worst.values())

    def causes(self, spec):
        return [(each.part, each.cause) for result in self.run(spec) for each in result.findings]


def losing_large_packets(port):
    return lambda name, ports: "loses large" if name == "transfer" and ports[0] == port else "works"


def test_a_hang_over_a_port_that_drops_large_packets_ends_in_that_port_in_rounds_that_do_not_grow():
    rounds = set()
    for hosts in (8, 32):
        cluster = Cluster(hosts, lambda job: HANG, losing_large_packets("n5/mlx5_1"))
        assert cluster.causes(collective("sum", "cluster")) == [("n5/mlx5_1", "path-mtu")]
        assert len(cluster.checks) == 1
        rounds.add(cluster.rounds)
    assert len(rounds) == 1


def test_the_ports_of_one_host_are_tested_if_its_collective_went_through_them():
    cluster = Cluster(1, lambda job: HANG, losing_large_packets("n0/mlx5_1"))
    assert cluster.causes(collective("nics", "nics")) == [("n0/mlx5_0 <-> n0/mlx5_1", "path-mtu")]
    assert cluster.causes(collective("sum", "host")) == [("n0", "unknown")]


def test_a_port_that_the_route_leaves_out_is_not_blamed():
    over_one_rail = replace(HANG, route=Route(network="IB", transports=("NET",), nics=("mlx5_0:1",)))
    cluster = Cluster(2, lambda job: over_one_rail, losing_large_packets("n1/mlx5_1"))
    assert cluster.causes(collective("sum", "cluster")) == [("the fabric", "unknown")]


def test_rails_that_are_apart_explain_only_what_no_narrower_layer_does():
    def apart(name, ports):
        crosses = len({port[-1] for port in ports}) == 2
        return {"transfer": "loses all", "other GID": "fails", "default class": "untried"}.get(
            crosses and name, "works"
        )

    def cause_if_cured_by(variable):
        cluster = Cluster(2, lambda job: variable not in dict(job.task.env) and HANG, apart)
        return cluster.causes(collective("sum", "cluster"))[0][1]

    assert cause_if_cured_by("NCCL_NET") == "rails-not-routed"
    assert cause_if_cured_by("NCCL_NET_GDR_LEVEL") == "collective-fails-with-gpudirect"


def test_a_gpu_that_fails_alone_is_named_before_its_peers():
    def sees(name, ports):
        return "hangs" if name == "peer copy" or (name, ports) == ("copy", ["n0/mlx5_1"]) else "works"

    ((part, cause),) = Cluster(1, lambda job: HANG, sees).causes(collective("sum", "host"))
    assert (part, cause) == (f"n0/GPU {FACTS.runtime.gpu_name(1)}", "gpu-hung")


def test_what_a_primitive_found_explains_it_without_an_experiment():
    full = finding("shm-small", Part("component", "n0", "/dev/shm"), "it is full")
    cluster = Cluster(1, lambda job: replace(WRONG, findings=(full,)) if job.task.id == "shm" else HANG)
    cluster.run(CheckSpec(id="shm", category="host/process"))
    before = cluster.rounds
    assert cluster.causes(collective("sum", "host")) == [("n0//dev/shm", "shm-small")]
    assert cluster.rounds == before + 1


def test_after_a_hang_the_groups_other_collectives_fail_without_running_and_other_hosts_go_on():
    cluster = Cluster(2, lambda job: job.slot.host == "n1" and "NCCL_P2P_DISABLE" not in dict(job.task.env) and HANG)
    assert cluster.causes(collective("sum", "host")) == [("n1/peer access", "collective-fails-with-p2p")]
    assert {(job.worker, job.timeout_s) for job in cluster.checks[2:]} == {("new", 90)}
    cluster.checks.clear()
    assert [result.outcome for result in cluster.run(collective("gather", "host"))] == ["pass"] * 2 + ["fail"] * 2
    assert cluster.causes(collective("wide", "cluster")) == [("n1/peer access", "collective-fails-with-p2p")]
    assert [job.slot.host for job in cluster.checks] == ["n0"]


def test_a_collective_that_is_not_run_names_the_one_that_hung():
    cluster = Cluster(1, lambda job: HANG)
    cluster.run(collective("sum", "host"))
    results = cluster.run(collective("gather", "host"))
    assert {(each.reason, each.failed_by) for each in results} == {("not run, because sum hung", "partner")}


def test_a_hang_between_hosts_keeps_no_host_from_its_own_collectives():
    cluster = Cluster(2, lambda job: job.task.id == "wide" and HANG)
    cluster.run(collective("wide", "cluster"))
    assert {result.outcome for result in cluster.run(collective("sum", "host"))} == {"pass"}


def test_after_wrong_data_the_other_collectives_run_once_and_share_the_cause():
    cluster = Cluster(1, lambda job: job.task.id != "sound" and not job.task.env and WRONG)
    first = cluster.causes(collective("sum", "host"))
    cluster.checks.clear()
    assert cluster.causes(collective("gather", "host")) == first == [("n0/NVLink SHARP", "collective-fails-with-nvls")]
    assert cluster.causes(collective("sound", "host")) == []
    assert [job.task.id for job in cluster.checks] == ["gather", "sound"]


def test_a_warning_of_the_check_does_not_stand_in_for_a_cause():
    warning = finding("collective-library-differs", Part("host", "n0"), "it differs", severity="warning")
    cluster = Cluster(1, lambda job: replace(WRONG, findings=(warning,), suspects=(1,)))
    assert cluster.causes(collective("sum", "host"))[0][1] == "collective-rank-at-fault"


def test_groups_that_share_a_host_are_each_explained():
    cluster, spec = Cluster(3, lambda job: HANG, losing_large_packets("n2/mlx5_0")), collective("sum", "cluster")
    groups = cluster.slots[:4], cluster.slots[2:]
    unknown, lossy = cluster.diagnosis.explain([(spec, dict.fromkeys(slots, HANG)) for slots in groups])
    assert (unknown, lossy.part, lossy.cause) == (None, "n1/mlx5_0 <-> n2/mlx5_0", "path-mtu")
