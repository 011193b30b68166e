"""Applies the rules to a case. It asks for one experiment at a time, and only for those that a rule turns on."""

from typing import NamedTuple

from msgspec.structs import replace

from hva.diagnose.case import EXPERIMENTS, Case, End, Question
from hva.diagnose.ofi_rules import rules_for
from hva.diagnose.rules import ANY, BACK, Rule
from hva.diagnose.table import finding
from hva.model.diagnosis import Observation
from hva.model.parts import Part, combination
from hva.model.result import Finding
from hva.model.spec import Unmet

UNKNOWN = "unknown"


class Conclusion(NamedTuple):
    finding: Finding
    # None if no rule holds.
    rule: Rule | None = None
    # The end that the rule holds for.
    end: int = 0

    @property
    def reproduced(self) -> bool:
        """Tells whether an experiment has shown the fault again."""
        return bool(self.rule and self.rule.seen)


def next_step(case: Case) -> Question | Conclusion:
    """Returns the conclusion, or a question. The caller puts its answer in `case.observations`, and calls again."""
    own = [each for each in case.failures if each.failed_by != "partner"]
    for rule in rules_for(case):
        if rule.on not in case.uses or (rule.seen and not case.started):
            continue
        if rule.trigger is ANY or any(rule.trigger.matches(case, each) for each in own):
            for index in range(len(case.ends)):
                if step := _apply(rule, case, index):
                    return step
    return Conclusion(_broken_need(case, case.unmet) if case.unmet else _unknown(case))


def _broken_need(case: Case, unmet: Unmet) -> Finding:
    """Gives the cause that the need has named. One of libfabric is the whole host's, unless it omits one port."""
    of_the_library = unmet.cause.startswith("libfabric-") and unmet.cause != "libfabric-omits-port"
    part = Part("component", case.ends[0].host, "libfabric") if of_the_library else _suspect(case)
    if unmet.cause == "imex-channel-missing":
        part = Part("host", case.ends[0].host)
    return finding(unmet.cause or "need-broken", part, unmet.reason, "observed", remedy=unmet.remedy)


def _apply(rule: Rule, case: Case, index: int) -> Question | Conclusion | None:
    end, observed = case.ends[index], []
    for name, wanted in rule.seen.items():
        question = Question(name.removesuffix(BACK), 1 - index if name.endswith(BACK) else index)
        if question not in case.observations:
            return question
        observed.append(case.observations[question])
        if observed[-1].seen not in wanted:
            return None
    if rule.given and not rule.given.holds(case, end):
        return None
    state = None
    if rule.in_state:
        question = Question("NIC state" if rule.on in ("nic", "path") else "GPU state", index)
        if question not in case.observations:
            return question
        found = (each for each in case.observations[question].findings if each.cause == rule.cause)
        if not (state := next((each for each in found if _concerns(each, rule, end)), None)):
            return None
    cause = _finding(rule, case, index, observed, state)
    return Conclusion(replace(cause, log=state.log if state else (), ruled_out=_ruled_out(case)), rule, index)


def _concerns(state: Finding, rule: Rule, end: End) -> bool:
    """Tells whether a host check's finding is about this end. One device's fault doesn't explain another's."""
    part = state.parts[0]
    if rule.on in ("nic", "path"):
        # The part of `arp-flux` is a subnet.
        return part.device in ("", end.nic, end.nic_part.nic_name) or state.cause == "arp-flux"
    if part.kind == "gpu":
        # A partition's address is its GPU's, with another function.
        return rule.on == "peers" or end.gpu is None or part.device.partition(".")[0] == end.gpu.partition(".")[0]
    return part.kind != "nic"


def _finding(rule: Rule, case: Case, index: int, observed: list[Observation], state: Finding | None) -> Finding:
    end, details = case.ends[index], [each.detail for each in observed] or [""]
    summary = rule.says.format(
        here=end.nic_part,
        there=case.ends[index - 1].nic_part,
        reason=case.failures[0].reason,
        state=state.summary if state else "",
        ticket=case.ticket,
        detail=details[0],
        last=details[-1],
    )
    if state:
        return finding(rule.cause, combination(state.parts), summary, rule.evidence, remedy=state.remedy)
    if rule.part:
        component = Part("component", end.host, rule.part.format(ticket=case.ticket))
        return finding(rule.cause, component, summary, rule.evidence)
    parts = {
        "nic": end.nic_part,
        "gpu": end.gpu_part,
        "path": case.path,
        "peers": (observed[0].part or Part("component", end.host, "GPUs")) if observed else Part("host", end.host),
        "gpudirect": combination([end.nic_part, end.gpu_part]),
    }
    return finding(rule.cause, parts[rule.on], summary, rule.evidence, remedy=rule.remedy)


def _suspect(case: Case) -> Part:
    end = case.ends[0]
    if "path" in case.uses:
        return case.path
    if "peers" in case.uses or not case.uses & {"gpu", "nic"}:
        return Part("host", end.host)
    return end.nic_part if "nic" in case.uses else end.gpu_part


def _by_experiment(case: Case) -> dict[str, list[Observation]]:
    """Returns the observations of each experiment that can rule something out."""
    by_experiment: dict[str, list[Observation]] = {}
    for question, observation in case.observations.items():
        if EXPERIMENTS[question.experiment].rules_out:
            by_experiment.setdefault(question.experiment, []).append(observation)
    return by_experiment


def _ruled_out(case: Case) -> tuple[str, ...]:
    """Lists the causes whose experiment has worked at every end."""
    return tuple(
        EXPERIMENTS[name].rules_out
        for name, seen in _by_experiment(case).items()
        if len(seen) == len(case.ends) and all(each.seen == "works" for each in seen)
    )


def _unknown(case: Case) -> Finding:
    ruled_out, odd = _ruled_out(case), []
    for name, observations in _by_experiment(case).items():
        odd += [f"{name}: {each.detail}" for each in observations if each.seen not in ("works", "untried")][:1]
    summary = f"the cause is unknown; ruled out: {'; '.join(ruled_out) or 'nothing'}"
    summary += "".join(f"; also seen in {each}" for each in odd)
    return replace(finding(UNKNOWN, _suspect(case), summary, "observed"), ruled_out=ruled_out)
