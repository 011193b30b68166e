"""The files that a run's verdict goes to. None ever holds half a report, or an earlier run's PASS."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from hva.files.storage import descriptor_of, is_stream, write_atomically
from hva.model.errors import LoadError, OutputError, UsageError
from hva.model.report import Report
from hva.model.settings import Settings
from hva.runner.report import make_report
from hva.runner.state import Layout, RunState

UNFINISHED = "the run did not finish"


class Destination(NamedTuple):
    """The files that show a verdict."""

    report: str | None
    prometheus: str | None = None
    # The others that are made from the report at the end.
    views: Sequence[str | None] = ()

    @property
    def files(self) -> list[Path]:
        """Returns the files that exist. Pipes and devices keep nothing, and /dev/stdout may be a job's whole log."""
        paths = (path for path in (self.report, self.prometheus, *self.views) if path and descriptor_of(path) is None)
        return [Path(path) for path in paths if os.path.isfile(path)]  # noqa: PTH113 - never raises

    def withdraw_verdict(self) -> None:
        """Leaves no earlier PASS for a run that is killed. Prometheus's other series must not vanish meanwhile."""
        for file in self.files:
            with suppress(OSError, OutputError):
                if self.report and file == Path(self.report):
                    save(self.report, make_report(RunState(Layout(Settings())), UNFINISHED), False)
                    continue
                if self.prometheus and file == Path(self.prometheus):
                    from hva.views.prometheus import without_a_pass

                    write_atomically(str(file), without_a_pass(file.read_bytes()), "prometheus output")
                    continue
            with suppress(OSError):  # A link must still lead somewhere afterwards.
                os.truncate(file, 0) if file.is_symlink() else _void(file)

    @contextmanager
    def withdrawn(self) -> Iterator[None]:
        """Withdraws the earlier verdict at once, and puts it back if the command is refused for bad input."""
        earlier = {}
        for file in self.files:
            with suppress(OSError):
                earlier[file] = file.read_bytes(), file.stat()
        self.withdraw_verdict()
        try:
            yield
        except UsageError as error:
            for file, (data, status) in {} if isinstance(error, LoadError) else earlier.items():
                with suppress(OSError, OutputError):
                    write_atomically(str(file), data, "earlier output")
                    file.chmod(status.st_mode)
                    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
                    os.chown(file, status.st_uid, status.st_gid)
            raise


def save(path: str, report: Report, final: bool) -> None:
    """Writes a report. One that isn't `final` is a FAIL that stands if the run is killed. Raises OutputError."""
    if not final and is_stream(path):  # It keeps nothing, and its reader expects one report.
        return
    try:
        write_atomically(path, report.to_json() + b"\n", "report")
    except OutputError:
        if not final:
            _void(Path(os.path.realpath(path)))
        raise


def _void(earlier: Path) -> None:
    try:
        earlier.unlink()
    except OSError:
        with suppress(OSError):
            os.truncate(earlier, 0)
