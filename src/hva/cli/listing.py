"""`hva --list` and `hva --lint`."""

import os
from datetime import date

from hva.agent.loop import Loop
from hva.cli import streams
from hva.gate.authoring import CATCH_ALL, idle_rows, lacks_only_our_checks
from hva.gate.policy import Policy
from hva.gate.selection import api_of, select, time_limit, without_unwanted_synthetic
from hva.gate.waivers import refuse_bad_causes
from hva.launch.interrupts import interruptible
from hva.launch.session import Session
from hva.machine.files import Root
from hva.machine.gpus import likely_api
from hva.machine.topology import read_topology
from hva.model.errors import UsageError
from hva.model.settings import CheckClass, Settings
from hva.model.spec import CheckSpec
from hva.runner.catalogue import describe_checks, read_catalogue
from hva.runner.place import find_layout
from hva.runner.policy import chosen_policy, platform_policy
from hva.views.text import columns


def list_checks(settings: Settings) -> int:
    with interruptible() as loop:
        specs = select(describe_checks(loop, settings), settings)
        policy = _policy(loop, settings, specs) if settings.filter_class else chosen_policy(settings, specs)
    api = _api(settings)
    lines = [
        f"{spec.id}  [{spec.category_on(api)}, {spec.topology}, functional, timeout={time_limit(spec, settings):g}s]"
        for spec in specs
        if settings.filter_class is None or settings.filter_class in _classes(spec, policy)
    ]
    if lines:
        streams.emit("\n".join(lines))
    return 0


def lint_policy(settings: Settings) -> int:
    with interruptible() as loop:
        catalogue = read_catalogue(loop, settings)
        refuse_bad_causes(settings.config.waivers, catalogue.causes)
        specs = select(catalogue.checks, settings)
        policy = _policy(loop, settings, specs)
    for waiver in (each for each in settings.config.waivers if each.until < date.today()):
        streams.complain(f"warning: the waiver of {waiver.cause} on {waiver.part} ran out after {waiver.until}")
    if policy is None and settings.config.waivers:
        streams.emit(f"lint: {len(settings.config.waivers)} waiver(s) are valid; there is no policy for this platform")
        return 0
    if policy is None:
        raise UsageError("--lint: there is no policy for this platform; name one with --policy or --vendor")
    for warning in idle_rows(policy, [spec.id for spec in catalogue.checks]):
        streams.complain(f"warning: {warning}")
    specs, api = without_unwanted_synthetic(specs, settings, policy), _api(settings)
    unlisted = [spec for spec in specs if not policy.rows_for(spec.id)]
    lines = [f"lint: {policy.path} lists {len(specs) - len(unlisted)} of {len(specs)} checks"]
    if lacks_only_our_checks(policy, specs):
        lines += [
            f"lint: it has all of ROCm's suite; to run the {len(unlisted)} others where they apply, add this row:",
            CATCH_ALL,
        ]
    else:
        rows = [(spec.id, spec.category_on(api), "NOT IN POLICY") for spec in unlisted]
        lines[:0] = columns([("TEST ID", "CATEGORY", "STATUS"), *rows])
    streams.emit("\n".join(lines))
    return int(bool(unlisted))


def _policy(loop: Loop, settings: Settings, specs: list[CheckSpec]) -> Policy | None:
    if policy := chosen_policy(settings, specs):
        return policy
    with Session(loop, settings) as session:
        layout = find_layout(session)
    return platform_policy(layout.environments[layout.slots[0]], settings)


def _classes(spec: CheckSpec, policy: Policy | None) -> set[CheckClass]:
    """Returns the classes that the policy can give the check, whatever `when` says."""
    return {row.check_class for row in policy.rows_for(spec.id)} if policy else {"must_pass"}


def _api(settings: Settings) -> str:
    if settings.backend:
        return api_of(settings.backend)
    topology = read_topology(Root(), os.environ)
    return "opencl" if settings.allow_cpu and not topology.gpus else likely_api(topology)
