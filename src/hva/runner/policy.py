"""The third stage: finds the policy of a run, by its flags or else by its hardware."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hva.files.storage import read_input
from hva.gate.policy import Policy, parse_policy
from hva.gate.requests import missing_checks
from hva.gate.selection import asks_for_synthetic
from hva.launch.session import Session
from hva.model.environment import Environment
from hva.model.errors import UsageError, near_misses
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.runner.discover import look_up_symbols
from hva.runner.state import Layout, Remarks, RunState

# In the bundle it is a link to bin/policy, where a site may add files of its own.
SHIPPED = (Path(__file__).parent.parent / "policy").resolve()
_SHIPPED_FOR_ANY_NIC = "mi300", "mi350"


class PolicyChoice(NamedTuple):
    # None in a discovery run.
    policy: Policy | None
    # Its facts have the symbols that the policy asks about.
    layout: Layout
    remarks: Remarks


def choose_policy(session: Session, state: RunState, platform: Environment) -> PolicyChoice:
    """Settles the policy, and names its rows that no check answers. Raises UsageError."""
    settings = state.settings
    policy = state.policy or platform_policy(platform, settings)
    if policy is None:
        files = " or ".join(f"{key}.csv" for key in platform_keys(platform)) or "this platform"
        warning = f"no policy for {files}: in discovery mode every check that applies must pass"
        return PolicyChoice(None, state.layout, Remarks(warnings=() if settings.no_policy else [warning]))
    facts, failures = look_up_symbols(session, state.layout.facts, policy.symbols)
    layout = state.layout if facts == state.layout.facts else replace(state.layout, facts=facts)
    missing, gaps = missing_checks(policy, state.catalogue, list(layout.environments.values()), settings)
    return PolicyChoice(policy, layout, Remarks(failures + missing, gaps=gaps))


def chosen_policy(settings: Settings, selected: Sequence[CheckSpec]) -> Policy | None:
    """Returns the policy that the flags choose; None if it is for the hardware to choose. Raises UsageError."""
    if settings.policy is not None:
        return _load(settings.policy)
    if settings.vendor is not None:
        if policy := _first_of([settings.vendor]):
            return policy
        known = [file.stem for folder in _folders() for file in folder.glob("*.csv")]
        hint = near_misses(settings.vendor, known)
        raise UsageError(f"--vendor: no {settings.vendor}.csv in {', '.join(map(str, _folders()))}{hint}")
    return _load(str(SHIPPED / "synthetic.csv")) if asks_for_synthetic(selected, settings) else None


def platform_policy(environment: Environment, settings: Settings) -> Policy | None:
    """Finds the most specific file. A shipped policy for the GPU alone serves any NIC, which a site's may not."""
    if settings.no_policy:
        return None
    for_gpu = SHIPPED / f"{environment.gpu_model}.csv"
    serves = environment.gpu_model in _SHIPPED_FOR_ANY_NIC and os.path.lexists(for_gpu)
    return _first_of(platform_keys(environment)) or (_load(str(for_gpu)) if serves else None)


def platform_keys(environment: Environment) -> list[str]:
    gpu, nic = environment.gpu_model, environment.vendor
    keys = [] if nic is None else [f"{gpu}_{nic}", nic] if gpu else [nic]
    # A site's file for the GPU alone serves a host that libibverbs would list no device of.
    no_verbs = all(each.provider not in (None, "efa") for each in environment.rdma_devices)
    return [*keys, gpu] if gpu and no_verbs else keys


def _first_of(keys: Sequence[str]) -> Policy | None:
    paths = (folder / f"{key}.csv" for key in keys for folder in _folders())
    # A file that is there and can't be read is an error: passing over it would quietly change the gate.
    return next((_load(str(path)) for path in paths if os.path.lexists(path)), None)


def _folders() -> list[Path]:
    named = os.environ.get("HVA_POLICY_DIR")
    if named and not os.access(f"{named}/.", os.X_OK):
        raise UsageError(f"HVA_POLICY_DIR: {named} is no folder that can be read")
    beside_executable = Path(sys.argv[0]).absolute().parent / "policy"
    return list(dict.fromkeys([*([Path(named)] if named else []), beside_executable, SHIPPED]))


def _load(path: str) -> Policy:
    return parse_policy(read_input(path, "policy"), path)
