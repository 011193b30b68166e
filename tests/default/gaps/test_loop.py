"""From a gap in a library's source to a proven check, by the commands alone."""

import json
import re

import pytest

from hva.gaps.skeleton import skeleton
from hva.kit.patterns import Pattern
from hva.kit.verbs import write
from support.compatibility import COLLECTIVES_CALL, COLLECTIVES_CALL_NICS

LIBRARY = """
    void start(CUstream stream) {
    #if CUDA_VERSION >= 12000
        CUCHECK(cuCtxPushCurrent(context));
        CUCHECK(cuMemcpy(to, from, size));
    #endif
        CUDACHECK(cudaMemcpyAsync(to, from, size, kind, stream));
    }
"""
BODY = """\
    from ctypes import c_size_t, c_void_p

    source, target = gpu.alloc(4, b"data"), gpu.pinned(4)
    gpu.call("cuMemcpy", c_void_p(target.address), c_void_p(source.address), c_size_t(4))
    target.expect(b"data")
"""
ID = "cu_memcpy_works"


def gaps(hva, *flags):
    run = hva("gaps", "library.cu", *flags)
    assert run.code == 0, run
    return run, {item["call"]: item for item in json.loads((hva.folder / "proposed_tests.json").read_text())["items"]}


def test_every_call_of_nccl_and_rccl_is_covered(hva):
    names = (COLLECTIVES_CALL + COLLECTIVES_CALL_NICS).split()
    hva.write("library.cu", "void all(void) {" + "".join(f"{name}(0);\n" for name in names) + "}")
    run, items = gaps(hva)
    assert {call: item["status"] for call, item in items.items()} == dict.fromkeys(names, "COVERED")
    assert re.search("note: covered only through a HIP twin.*: cudaGetLastError", run.stderr)


def test_the_gpu_calls_that_nvshmem_and_deepep_add_are_covered(hva):
    names = """cuCtxGetFlags cuCtxSetFlags cuFlushGPUDirectRDMAWrites cuPointerGetAttributes cuPointerSetAttribute
        cudaGetSymbolAddress cudaGridDependencySynchronize cudaIpcGetEventHandle cudaIpcOpenEventHandle
        cudaLibraryLoadFromFile cudaLibraryUnload cudaMemcpy2DAsync cudaStreamCreateWithPriority
        cudaTriggerProgrammaticLaunchCompletion""".split()  # noqa: SIM905
    hva.write("library.cu", "void all(void) {" + "".join(f"{name}(0);\n" for name in names) + "}")
    assert {call: item["status"] for call, item in gaps(hva)[1].items()} == dict.fromkeys(names, "COVERED")


def test_the_total_counts_only_what_exists_and_names_the_libraries_that_it_leaves_out(hva):
    hva.write("library.cu", "void f() { lazy_cuMemMap(p); cuMemFrobnicate(p); nvmlInit(); }")
    run, items = gaps(hva)
    assert (list(items), "cuMemFrobnicate" in run.stderr) == (["cuMemMap"], True)
    assert run.lines[-1] == "covered: 1 of 1 calls (100%) | not scanned: NVML | -> proposed_tests.json"


def test_gaps_new_a_written_body_run_prove_gaps_again_and_summarize(hva):
    hva.write("library.cu", LIBRARY)
    run, items = gaps(hva)
    assert (items["cudaMemcpyAsync"]["status"], items["cuMemcpy"]["status"]) == ("COVERED", "PROPOSE")
    assert items["cuMemcpy"].items() >= {"id": ID, "sites": ["library.cu:4"], "when": "cuda>=12.0;applies"}.items()
    assert re.fullmatch(r"covered: \d of 3 calls \(\d\d%\) \| -> proposed_tests.json", run.lines[-1])

    assert hva("new", ID, "--category", "gpu/site", "--from", "proposed_tests.json").code == 0
    flags = ("--checks", f"{ID}.py", "--filter", ID, "--backend", "sim-cuda")
    assert "has no body yet" in hva(*flags, "--policy", f"{ID}.csv").checks[ID]["reason"]
    run, items = gaps(hva, "--checks", f"{ID}.py")
    assert items["cuMemcpy"]["status"] == "PROPOSE"
    assert re.search(f"note: {ID} doesn't count.*sim-cuda: .*has no body yet.*--from-report", run.stderr)

    source = hva.folder / f"{ID}.py"
    source.write_text(re.sub(r"    raise NotImplementedError.*\n", BODY, source.read_text()))
    run = hva(*flags, "--policy", f"{ID}.csv", "--kind", "perf")
    assert (run.code, run.checks[ID]["perf"][f"{ID}.lat.unit"]) == (0, "us/op")
    assert hva("prove", *flags).code == 0
    for evidence in (("--checks", source), ("--from-report", "report.json")):
        assert gaps(hva, *evidence)[1]["cuMemcpy"]["covered_by"] == [ID]
    assert re.search(r"^cuda/site +1 +0 +0 +0$", hva("summarize", "report.json").stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("path", "message"), [("absent", "no such file"), (".", "found no HIP, CUDA, verbs or libfabric call")]
)
def test_nothing_to_scan_is_exit_2_and_not_full_coverage(hva, path, message):
    hva.write("plain.c", "int main(void) { return 0; } // hipMalloc(p)")
    run = hva("gaps", path)
    assert (run.code, run.stdout, message in run.stderr) == (2, "", True)


def test_new_adds_to_a_policy_and_overwrites_no_check(hva):
    policy = hva.write("site.csv", "# ours\nMemset_Sync,MUST_PASS")
    assert hva("new", "my-nic.1", "--category", "verbs/site", "--policy", policy).code == 0
    assert (hva.folder / policy).read_text() == "# ours\nMemset_Sync,MUST_PASS\nmy-nic.1,MUST_PASS,applies\n"
    assert hva("--checks", "my-nic.1.py", "--list", "--filter", "my-*").stdout.startswith("my-nic.1  [verbs/site, ")
    assert [hva("new", name, "--category", "gpu/site").code for name in ("my-nic.1", "Memset_Sync", "../up")] == [2] * 3


def test_the_example_in_a_skeleton_is_a_body_that_can_be_proven(hva):
    assert hva("new", "mine", "--category", "gpu/site").code == 0
    source = hva.folder / "mine.py"
    source.write_text(re.sub(r"    raise NotImplementedError.*\n", "", source.read_text().replace("#     ", "")))
    assert hva("prove", "--checks", source, "--filter", "mine", "--backend", "sim-cuda").code == 0


def test_the_example_for_a_nic_uses_public_names_that_its_skeleton_imports():
    names = {}
    exec(skeleton("mine", "verbs/site", None).partition("@check")[0], names)
    assert (names["write"], names["Pattern"]) == (write, Pattern)
