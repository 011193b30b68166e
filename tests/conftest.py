"""Rules for every lane. A lane is a folder of tests/."""

import os

import pytest
from hypothesis import settings

from support.cli import Hva

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, report_multiple_bugs=False)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"a test may not skip, in any lane: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.fixture(scope="session", autouse=True)
def _locks_of_our_own(tmp_path_factory):
    """Lanes that run side by side must not take turns on the CPU device or on Soft-RoCE."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVA_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_seed():
    """A seed chooses data, partners and the sites of faults. With a new one each time, no failure would repeat."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVA_SEED", os.environ.get("HVA_SEED", "1"))
        yield


@pytest.fixture
def hva(tmp_path):
    """Runs the real command in an empty folder."""
    return Hva(tmp_path)
