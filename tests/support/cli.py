"""Runs the `hva` command as a user does."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "hva"]
# Far above any healthy run: it only keeps a hang from holding up the lane.
PATIENCE_S = 600


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def lines(self):
        return self.stdout.splitlines()

    @property
    def report(self):
        report = json.loads((self.folder / "report.json").read_text())
        assert report["verdict"] != "FAIL" or any(entry["gate_fail"] for entry in report["tests"])
        return report

    @property
    def checks(self):
        """The report's `tests[]`, by id, without the verdict's own row."""
        return {entry["id"]: entry for entry in self.report["tests"] if entry["id"] != "hva_verdict"}

    def with_status(self, status):
        return {name for name, entry in self.checks.items() if entry["status"] == status}

    def __repr__(self):
        return f"exit {self.code}\n{self.stdout}{self.stderr}"


@dataclass
class Hva:
    folder: Path
    command: tuple = tuple(COMMAND)

    def __call__(self, *args, env=None, **popen):
        return self.finish(self.start(*args, env=env, **popen))

    def start(self, *args, env=None, **popen):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        return subprocess.Popen(
            [*self.command, *map(str, args)], cwd=self.folder, env=environment, text=True, **pipes | popen
        )

    def finish(self, process):
        try:
            stdout, stderr = process.communicate(timeout=PATIENCE_S)
        finally:
            process.kill()
        return Run(process.returncode, stdout or "", stderr or "", self.folder)

    def write(self, name, text):
        """Writes a file into the folder, and returns its name."""
        (self.folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    def site(self, source, *args, **options):
        """Runs the checks in `source`, whose categories start with `site/`."""
        return self("--checks", self.write("site.py", source), "--filter-category", "site/*", *args, **options)
