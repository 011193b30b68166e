"""hva as users get it: built, installed outside the checkout, and run by someone with no rights there."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from hva.version import banner
from support.cli import PATIENCE_S, ROOT

LOCK = ("--constraint", ROOT / "requirements.lock")
NOBODY = 65534
# The oldest Python that hva supports, and the newest that conda-forge has.
PYTHONS = {"oldest": "python=3.10", "newest": "python"}
MAIN_JOB = ("--max-bytes", "64KiB", "--json", "--report", os.devnull)


def call(*command, **options):
    options = {"env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}, **options}
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False, **options)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return run.stdout


@pytest.fixture(scope="module")
def folder():
    """Unlike pytest's, any user may enter it."""
    with tempfile.TemporaryDirectory(prefix="hva-install-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def wheel(folder):
    """The one wheel, built from the sdist."""
    call(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=ROOT)
    call(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", *folder.glob("*.tar.gz"), cwd=folder
    )
    return next(folder.glob("hva-*-py3-none-linux_*.whl"))


@pytest.fixture(scope="module", params=PYTHONS)
def python(request, folder):
    assert shutil.which("micromamba"), "this lane needs micromamba on PATH"
    prefix = folder / request.param
    call("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "-c", "conda-forge", PYTHONS[request.param])
    return prefix / "bin/python"


def install(python, folder, *what):
    """Returns a function that runs the copy without root, a home or a folder that it may write."""
    venv = Path(tempfile.mkdtemp(dir=folder))
    call(python, "-m", "venv", venv)
    call(venv / "bin/pip", "install", *what)
    venv.chmod(0o555)
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    return venv, lambda *args: call(venv / "bin/hva", *args, cwd=venv, env={"HOME": "/nonexistent"}, **user)


def assert_it_works(hva, backend):
    report = json.loads(hva("--backend", backend, *MAIN_JOB))
    assert (report["verdict"], report["summary"]["passed"] > 70) == ("PASS", True)
    assert hva("--version").strip() == banner()
    assert report["harness"]["git_sha"] in banner()


def test_the_wheel_runs_on_each_python_and_stays_small(python, folder, wheel):
    venv, hva = install(python, folder, *LOCK, wheel)
    assert_it_works(hva, "sim-cuda")
    assert "lists" in hva("--lint", "--vendor", "mi350_ionic")
    assert "<html" in hva("--filter", "syn_pass", "--quiet", "--report", os.devnull, "--html", "/dev/stdout")
    assert sum(file.lstat().st_size for file in venv.rglob("*")) < 150e6


def test_a_git_url_installs_on_each_python(python, folder):
    assert_it_works(install(python, folder, *LOCK, f"git+{ROOT.as_uri()}@{banner().split()[-1][:-1]}")[1], "sim-hip")


def test_the_wheelhouse_is_all_that_a_machine_with_no_index_needs_and_the_selftest_passes_there(folder):
    call("make", "wheelhouse", f"WHEELHOUSE={folder / 'wheelhouse'}", cwd=ROOT)
    venv = folder / "air-gapped"
    call(sys.executable, "-m", "venv", venv)
    call(venv / "bin/pip", "--isolated", "install", "--no-index", "--find-links", folder / "wheelhouse", "hva")
    assert call(venv / "bin/hva", "selftest", cwd=folder).endswith("SELFTEST: PASS\n")


@pytest.mark.parametrize("how", ["make", "pip"])
def test_without_a_compiler_installing_says_what_to_install(how, tmp_path):
    call("git", "clone", "--quiet", ROOT, tmp_path)
    command = (
        ["make", "run"]
        if how == "make"
        else [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "."]
    )
    run = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"CC": "absent-cc"}, capture_output=True, text=True, check=False
    )
    assert (run.returncode != 0, "Traceback" in run.stdout + run.stderr) == (True, False)
    assert "hva needs a C compiler to install, and finds no `absent-cc`: install gcc" in run.stderr
