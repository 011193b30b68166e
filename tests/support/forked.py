"""Runs hva's `main` in a fork of the tests' process. In the virtual machine a new Python costs ten seconds a run."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import hva.cli
import hva.cli.run
from hva.agent.catalogue import load_builtin
from support.cli import Run


@dataclass
class ForkedHva:
    folder: Path

    def __call__(self, *args, prepare=lambda: None):
        """`prepare` runs first, in the new process."""
        load_builtin()
        output = self.folder / "output"
        if child := os.fork():
            return Run(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output.read_text(), "", self.folder)
        try:
            os.chdir(self.folder)
            file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(file, 1)
            os.dup2(file, 2)
            sys.stdout, sys.stderr, sys.argv = sys.__stdout__, sys.__stderr__, ["hva", *args]
            prepare()
            os._exit(hva.cli.main())
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(70)
