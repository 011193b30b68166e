"""Runs a check's body in this process, and turns however it ends into a result."""

import sys
import time
import traceback
from collections.abc import Callable

from msgspec.structs import replace

from hva.drivers.call_hooks import CALL_HOOKS
from hva.drivers.errors import DriverError
from hva.inject.injector import Injector
from hva.kit import patterns
from hva.kit.binding import BoundFunction
from hva.kit.gauge import Gauge
from hva.kit.mistakes import SITE_FILES, Mistake, in_plain_words, places_of, site_failure
from hva.kit.outcomes import ORACLES, fit, remember
from hva.kit.strays import Strays
from hva.kit.trial import Trial
from hva.model.result import Result

_STRAY = "in a thread or callback: "
# Of the check's limit. The rest is for saying what it left running.
_WAITING_SHARE = 0.9


def execute(body: Callable[[Trial], object], trial: Trial, injector: Injector | None = None) -> Result:
    """Runs the body and then frees what it made. The first failure is the result."""
    started = time.perf_counter()
    patterns.reseed(trial.settings.seed, trial.check_id)
    CALL_HOOKS.calls = set()
    ORACLES.clear()
    CALL_HOOKS.injector, CALL_HOOKS.crash_record.first_failure = injector, b""
    function = body.function if isinstance(body, BoundFunction) else body
    strays = Strays(function, time.monotonic() + _WAITING_SHARE * trial.limit_s)

    endings = [_ending_of(lambda: _expect_nothing_returned(function, body(trial)))]
    # A call that has failed in a thread meanwhile is the cause of whatever the check saw next.
    if endings[0] and (early := [error for error in strays.errors if isinstance(error, DriverError)]):
        endings.insert(0, _reported(early[0], _STRAY))
    while trial.releases:
        endings.append(_ending_of(trial.releases.pop(), "while freeing: "))
    if not any(endings) and not strays.errors:  # After the releases, because one of them may be what stops a thread.
        endings.append(_ending_of(strays.wait))
    endings += [_reported(error, _STRAY) for error in list(strays.errors)]
    endings.append(_failure_by_findings(trial, endings[0]))
    CALL_HOOKS.injector, CALL_HOOKS.crash_record.first_failure = None, b""

    failures = [ending for ending in endings if ending and ending.outcome == "fail"]
    result = next(filter(None, (*failures, *endings)), None) or Result("pass", "; ".join(trial.notes))
    # A waiver may excuse the parts that failed, so the speed of the others must still be judged.
    names_its_parts = result.failed_ports or result.explained_by
    has_speed = result.outcome == "pass" or (names_its_parts and trial.settings.config.waivers)
    return replace(
        result,
        reason=fit(result.reason),
        duration_ms=round((time.perf_counter() - started) * 1000, 3),
        calls=tuple(CALL_HOOKS.calls),
        oracles=tuple(ORACLES),
        findings=(*trial.findings, *result.findings),
        suspects=trial.suspects,
        gpus=tuple(trial.gpus),
        ports=tuple(trial.ports),
        route=trial.route,
        metrics=tuple(trial.metrics) if has_speed else (),
        withheld=tuple(dict.fromkeys(trial.withheld)) if has_speed and not result.failed_ports else (),
        rates=tuple(trial.fixture(Gauge).rates) if has_speed else (),
        faults_fired=injector.fired if injector else 0,
    )


def _failure_by_findings(trial: Trial, ending: Result | None) -> Result | None:
    """Returns the failure that the check's errors make. They are not all of it if its `ending` fails a gate too."""
    errors = [finding for finding in trial.findings if finding.severity == "error"]
    if not errors:
        return None
    more = f" (and {len(errors) - 1} more)" if errors[1:] else ""
    failure = Result("fail", f"{errors[0].part}: {errors[0].summary}{more}", failed_by="comparison")
    if ending and (ending.outcome == "skip" or (ending.outcome == "na" and trial.settings.strict)):
        return replace(failure, reason=f"{failure.reason}; the rest was not checked: {ending.reason}")
    return replace(failure, explained_by="findings")


def _expect_nothing_returned(function: object, value: object) -> None:
    if value is not None:
        raise Mistake(function, f"the check returned {value!r}; a check returns nothing, and fails by raising")


def _ending_of(step: Callable[[], object], context: str = "") -> Result | None:
    try:
        step()
    except BaseException as error:  # sys.exit(0) in a check is no pass either.
        return _reported(error, context)
    return None


def _reported(error: BaseException, context: str) -> Result:
    result = remember(error, context)
    if result.failed_by == "exception":
        if places := places_of(error, SITE_FILES):
            return site_failure(fit(context + in_plain_words(error)), places)
        traceback.print_exception(error, file=sys.__stderr__)
    return result
