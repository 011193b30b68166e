"""The result that an exception stands for, and the keeping of a check's first failure through a crash."""

import traceback

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from hva.drivers.call_hooks import CALL_HOOKS, CrashRecord
from hva.drivers.errors import DriverError, LibraryError
from hva.kit.outcomes import Mismatch, NoPart, NotCovered, PartnerLost, Skip
from hva.model.result import Result

_REASON_LIMIT = 2000


def remember(error: BaseException, context: str = "") -> Result:
    """The result that the error stands for. The first failure is kept where a crash or a hang can't lose it."""
    result = result_of(error, context)
    if result.outcome == "fail" and not CALL_HOOKS.crash_record.first_failure:
        CALL_HOOKS.crash_record.first_failure = msgpack.encode(replace(result, reason=fit(result.reason)))
    return result


def after_first_failure(crash_record: CrashRecord, death: Result) -> Result:
    """`death` says how a process ended. If its check had already failed, that comes first."""
    try:
        first = msgpack.decode(crash_record.first_failure, type=Result)
    except DecodeError:
        return death
    return replace(first, reason=f"{first.reason}; then {death.reason}", synth=death.synth, signal=death.signal)


def fit(reason: str) -> str:
    return reason[:_REASON_LIMIT].encode(errors="replace").decode()


def result_of(error: BaseException, context: str) -> Result:
    text = f"{context}{error}"
    match error:
        case Skip():
            return Result("skip", text)
        case NotCovered():
            return Result("na", text)
        case NoPart():
            return Result("none")
        case PartnerLost():
            return Result("fail", text, failed_by="partner")
        case DriverError():
            return Result("fail", text, failed_by="call", call=error.call, error=error.name)
        case LibraryError():
            return Result("fail", text, failed_by="call")
        case Mismatch():
            return Result("fail", text, failed_by="comparison", call=error.call, error=error.error)
        case AssertionError():
            return Result("fail", text if str(error) else context + _statement(error), failed_by="comparison")
    return Result("fail", f"{context}{type(error).__name__}: {error}", failed_by="exception")


def _statement(error: BaseException) -> str:
    """The place and the text of an `assert` that has no message."""
    frames = traceback.extract_tb(error.__traceback__)
    return f"{frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else "an assertion failed"
