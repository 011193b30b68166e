"""Runs the collectives among all GPUs on the hosts that can, and goes on without those that a search finds bad."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace as with_fields

from msgspec.structs import replace

from hva.diagnose.reasoning import UNKNOWN
from hva.fleet.group_tests import GroupTests, Results, outcome_of
from hva.fleet.host_findings import HostFindings
from hva.fleet.host_search import HostSearch, most_rounds
from hva.fleet.host_trials import Outcome, Verdict
from hva.fleet.report import with_parts
from hva.gate.devices import busy_slots
from hva.gate.plan import Step
from hva.model.fleet import Cluster
from hva.model.hosts import fold_hosts
from hva.model.report import Entry
from hva.model.result import Finding, Result
from hva.model.spec import CheckSpec
from hva.runner.execute import Conclusion, Executor
from hva.runner.jobs import Runs
from hva.runner.state import Remarks

# Each check may find other hosts bad. After so many searches, only one for slow hosts is still made.
_MOST_SEARCHES = 3
# About as many runs of a check as the diagnosis of one search makes.
_RUNS_TO_DIAGNOSE = 12


def spans_hosts(spec: CheckSpec) -> bool:
    return "collective" in spec.uses and spec.group in ("all", "scheduled")


def on_fit_hosts(step: Step) -> Step:
    """Lets a collective run on the hosts whose GPUs all can, where other hosts would keep its one group from it."""
    unfit = {slot.host for slot, decision in step.decisions.items() if not decision.runs}
    if not (spans_hosts(step.spec) and unfit):
        return step
    decisions = {slot: each for slot, each in step.decisions.items() if slot.host not in unfit or not each.runs}
    return Step(replace(step.spec, group="scheduled"), decisions)


def search_workload(specs: Sequence[CheckSpec], hosts: int) -> list[CheckSpec]:
    """Returns a check as often as the searches may take its time limit. The run's limit allows four runs of each."""
    longest = sorted(filter(spans_hosts, specs), key=lambda spec: spec.measures)[-1:] if hosts > 2 else []
    return longest * ((_MOST_SEARCHES + 1) * (most_rounds(hosts) + _RUNS_TO_DIAGNOSE) // 4)


class ClusterCollectives:
    """The collectives of one run that span its hosts."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._layout = executor, executor.state.layout
        self._took_part: set[str] = set()
        # The hosts that have passed every check together. None until one has passed or failed.
        self._passed: set[str] | None = None
        # The hosts that take no further part, and why.
        self._left_out: dict[str, str] = {}
        self._verdicts: list[Verdict] = []
        self._findings: list[Finding] = []
        # The sets of hosts of which no two passed. A later check's search would only show that again.
        self._hopeless: list[set[str]] = []
        self.crossed = False
        # The hosts whose data has crossed by another network than the kernel's.
        self._on_a_fabric: set[str] = set()

    def entries_of(self, step: Step) -> Iterator[Entry]:
        executor, spec = self._executor, replace(step.spec, group="all")
        idle = Step(step.spec, {slot: each for slot, each in step.decisions.items() if not each.runs})
        unstarted = with_parts(self._layout, idle, [*executor.diagnosis.runs_of(idle)][-1])
        busy = {slot: Result("na", why, slot.rank) for slot in step.slots for why in busy_slots(spec, [slot]).values()}
        self._left_out |= {slot.host: "other work keeps a GPU busy" for slot in busy}
        others = {**idle.decisions, **{slot: step.decisions[slot] for slot in busy}}

        def entry(group: Step, runs: Runs) -> Entry:
            whole = Step(step.spec if idle.decisions else spec, {**group.decisions, **others})
            return executor.entry(whole, Runs(runs.worst | unstarted.worst | busy, runs.count, runs.failed))

        while len(hosts := _hosts_of(group := self._group_of(step))) > 1:
            expected = any(each.check_class != "must_pass" for each in group.decisions.values())
            may_search = len(hosts) > 2 and not expected and set(hosts) not in self._hopeless
            searches_failure = may_search and len(self._verdicts) < _MOST_SEARCHES
            for runs in executor.diagnosis.runs_of(group):
                yield entry(group, runs)
                failed = any(result.outcome == "fail" for result in runs.worst.values())
                # A search takes the place of the second run, and a pair is quicker to diagnose than the whole.
                if failed and searches_failure:
                    break
            if failed and self._drops_hosts(hosts, runs.worst):
                continue
            first = outcome_of(runs.worst, executor.session.lost)
            if first.state != "void" and not (expected and failed):
                self._judge(group, runs.worst, first, searches_failure if failed else may_search)
            return
        alone = Step(spec, {slot: step.decisions[slot] for slot in step.slots})
        why = "no two hosts are left that can run it"
        yield entry(alone, Runs({slot: Result("na", why, slot.rank) for slot in alone.decisions}, 0, 0))

    def _group_of(self, step: Step) -> Step:
        out = {*self._left_out, *self._executor.session.lost}
        decisions = {slot: step.decisions[slot] for slot in step.slots if slot.host not in out}
        return Step(replace(step.spec, group="all"), decisions)

    def _drops_hosts(self, hosts: Sequence[str], results: Results) -> bool:
        """Leaves out the hosts that were lost, or whose known faults kept the check from running, if two are left."""
        blocking = (each for result in results.values() if result.symptom == "blocked" for each in result.findings)
        faults = {part.host: each.cause for each in blocking for part in each.parts}
        known = {host: faults[name] for host in hosts if (name := self._layout.facts[host].name) in faults}
        if not 2 <= len(set(hosts) - {*known, *self._executor.session.lost}) < len(hosts):
            return False
        self._left_out |= {host: f"an earlier check found a fault there [{cause}]" for host, cause in known.items()}
        return True

    def _judge(self, group: Step, results: Results, first: Outcome, searches: bool) -> None:
        """Narrows the hosts that have passed so far down to those that pass this check."""
        hosts, failed = _hosts_of(group), first.state == "failed"
        self._took_part.update(hosts)
        earlier, self._passed = self._passed, set()
        tests = GroupTests(self._executor, group)
        words = HostFindings(self._executor, group.spec, tests)
        passed = set() if failed else set(hosts)
        if searches and (failed or first.rate):
            search = HostSearch(hosts, tests.run_round, self._layout.config.sibling_share)
            tests.note(tuple(hosts), results)
            self._verdicts.append(verdict := search.run(first))
            passed = set(verdict.passed)
            self._findings += (plain := words.without_causes(verdict))
            self._executor.announce(f"the diagnosis of {group.spec.id}")
            self._findings[len(self._findings) - len(plain) :] = words.with_causes(verdict)
            if not passed:
                self._hopeless.append(set(hosts))
            elif failed or verdict.bad:
                out = set(hosts) - passed - verdict.slow.keys()
                self._left_out |= dict.fromkeys(out, f"it was left out to let {group.spec.id} pass")
        elif failed and len(hosts) == 2 and not self._is_explained(hosts, results):
            self._findings.append(words.of_no_pair(hosts, results))
        self._passed = passed if earlier is None else passed & earlier
        self.crossed |= bool(passed)
        routes = ((slot.host, result.route) for slot, result in results.items() if result.route and not failed)
        self._on_a_fabric.update(host for host, route in routes if "NET" in route.transports and not route.on_sockets)

    def _is_explained(self, hosts: Sequence[str], results: Results) -> bool:
        return _has_a_cause(results) or not self._executor.diagnosis.fail_by_themselves.isdisjoint(hosts)

    def after(self, sweep: Conclusion) -> Conclusion:
        """Adds to the sweep's conclusion. A fabric that hva can't drive only warns if the library's data crossed it."""
        if self._on_a_fabric.issuperset(self._layout.facts):
            findings = [
                replace(each, severity="warning", summary=f"{each.summary}; only the collectives crossed the fabric")
                if each.cause == "nothing-paired"
                else each
                for each in sweep.remarks.findings
            ]
            sweep = with_fields(sweep, remarks=with_fields(sweep.remarks, findings=findings))
        return sweep + self._conclude()

    def _conclude(self) -> Conclusion:
        by_reason: dict[str, list[str]] = {}
        for host, why in self._left_out.items():
            by_reason.setdefault(f"collectives among all hosts: {why}", []).append(host)
        untested = {why: self._fold(hosts) for why, hosts in by_reason.items()}
        if self._passed is None:
            return Conclusion(Remarks(untested=untested))
        passed = self._passed.difference(self._executor.session.lost, self._left_out)
        bad = {host for verdict in self._verdicts for host in verdict.bad}
        slow = {host for verdict in self._verdicts for host in verdict.slow} - bad
        cluster = Cluster(
            hosts=len(self._took_part),
            rounds=sum(verdict.rounds for verdict in self._verdicts) or 1,
            bad=self._fold(bad),
            slow=self._fold(slow),
            undecided=self._fold(self._took_part.difference(passed, bad, slow, self._executor.session.lost)),
            passed=self._fold(passed),
        )
        return Conclusion(Remarks(self._findings, untested=untested), cluster=cluster)

    def _fold(self, hosts: Iterable[str]) -> str:
        return fold_hosts(self._layout.facts[host].name for host in hosts)


def _hosts_of(step: Step) -> list[str]:
    return list(dict.fromkeys(slot.host for slot in step.decisions))


def _has_a_cause(results: Results) -> bool:
    return any(each.severity == "error" and each.cause != UNKNOWN for one in results.values() for each in one.findings)
