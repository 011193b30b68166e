"""Whatever the library is like, the run gives a clear result and a whole report."""

import subprocess
from pathlib import Path

import pytest

HOST = ("--backend", "sim-cuda", "--filter", "host_all_gather")
NAME = "libnccl.so.2"


@pytest.fixture
def fake(tmp_path):
    def build(*defines, folder="lib"):
        path = tmp_path / folder / NAME
        path.parent.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_name("fake_library.c")
        subprocess.run(["cc", "-shared", "-fPIC", *(f"-D{each}" for each in defines), "-o", path, source], check=True)
        return path

    return build


def ended(run, code):
    assert (run.code, run.report["stopped"]) == (code, None), run
    assert "Traceback" not in run.stderr
    return run.checks["host_all_gather"]


def test_without_a_library_the_checks_are_not_covered_and_the_line_says_how_to_name_one(hva):
    run = hva("--backend", "sim-cuda", "--filter", "host_[ah]*", "--expect", "gpus=1", "--set", "diagnose=false")
    assert run.checks["host_all_gather"]["status"] == "skip"
    assert any(line.startswith("not covered") and "HVA_NCCL_LIBRARY=PATH" in line for line in run.lines), run


@pytest.mark.parametrize("kind", ["absent", "no library", "another library", "lacks a dependency", "crashes on load"])
def test_a_named_library_that_cannot_be_used_fails_and_blames_no_device(hva, fake, kind):
    path, words = {
        "absent": lambda: (hva.folder / NAME, "No such file"),
        "no library": lambda: (hva.folder / hva.write(NAME, "text"), "too short"),
        "another library": lambda: ("libm.so.6", "is no NCCL"),
        "lacks a dependency": lambda: (fake("NEEDS_MORE"), "absent_function"),
        "crashes on load": lambda: (fake("CRASH_ON_LOAD"), "died of SIGABRT in dlopen"),
    }[kind]()
    run = hva(*HOST, env={"HVA_NCCL_LIBRARY": path})
    entry = ended(run, 1)
    assert (entry["status"], words in entry["reason"]) == ("fail", True), run
    assert {each["cause"] for each in run.report["findings"]} == {"collective-library-broken"}


@pytest.mark.parametrize(
    ("code", "words"), [(2708, "2.7.8 ({}) is too old"), (21403, "2.14.3 ({}) is older than the GPU")]
)
def test_an_old_library_is_not_covered(hva, fake, code, words):
    path = fake(f"VERSION={code}")
    entry = ended(hva(*HOST, env={"HVA_NCCL_LIBRARY": path}), 1)
    assert entry["status"] == "skip"
    assert words.format(path) in entry["not_covered"]
    assert "HVA_NCCL_LIBRARY" in entry["not_covered"]


def test_a_mig_instance_is_not_covered(hva):
    entry = ended(hva(*HOST, env={"HVA_NCCL_LIBRARY": "double", "HVA_SIM_MACHINE": "partitioned"}), 1)
    assert (entry["status"], "MIG" in entry["not_covered"]) == ("na", True)


def test_a_crash_names_its_gpu_and_call_and_keeps_the_log_folded(hva, fake):
    run = hva(*HOST, "--set", "diagnose=false", env={"HVA_NCCL_LIBRARY": fake("CRASH_ON_RANK=2")})
    entry = ended(run, 1)
    assert "GPU 2: the worker died of SIGABRT in ncclCommInitRank" in entry["reason"]
    output = entry["results"][2]["output"]
    assert ("its last words" in output, output.count("the same again")) == (True, 1)


def test_a_refusal_gives_the_call_the_error_and_the_librarys_last_warning(hva, fake):
    entry = ended(hva(*HOST, "--set", "diagnose=false", env={"HVA_NCCL_LIBRARY": fake()}), 1)
    assert all(words in entry["reason"] for words in ("ncclCommInitRank", "ncclSystemError", "its last words"))


def test_the_loaders_library_comes_before_a_wheels_and_the_variable_before_both(hva, fake):
    wheel = fake("VERSION=2701", folder="job/lib/python3.12/site-packages/nvidia/nccl/lib")
    loaders, named = fake("VERSION=2702", folder="system"), fake("VERSION=2703")
    env = {}
    for path, version, name, value in (
        (wheel, "2.7.1", "VIRTUAL_ENV", hva.folder / "job"),
        (loaders, "2.7.2", "LD_LIBRARY_PATH", loaders.parent),
        (named, "2.7.3", "HVA_NCCL_LIBRARY", named),
    ):
        env[name] = value
        environment = hva(*HOST, env=env).report["nodes"][0]["environment"]
        assert (environment["nccl_path"], environment["nccl_version"]) == (str(path), version)
