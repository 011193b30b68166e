"""The PTX that checks load, under NVIDIA's own assembler."""

import re
import shutil
import subprocess

import pytest

from hva.checks.gpu.launch import _FRAME_SIZE, _FRAME_WORDS
from hva.drivers.gpu.kernels import for_sm_90, image, ptx_target, signatures, units, with_multimem
from support.toolchain import fetched


@pytest.fixture
def assemble(tmp_path):
    """Gives the code and the log."""

    def run(ptx, arch="sm_90", part="ptxas"):
        ptxas = tmp_path / part
        shutil.copy(fetched(part, "ptxas"), ptxas)
        ptxas.chmod(0o700)
        (tmp_path / "unit.ptx").write_bytes(ptx.rstrip(b"\0"))
        command = [ptxas, "--verbose", f"--gpu-name={arch}", "unit.ptx", "--output-file=out"]
        log = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
        return (tmp_path / "out").read_bytes(), log

    return run


def test_every_stand_in_becomes_a_multimem_instruction_that_assembles(assemble):
    ptx = with_multimem(image("multicast", "cuda"))
    assert set(re.findall(rb"(?m)^\s*multimem\.(\w+)", ptx)) == {b"st", b"ld_reduce"}
    assert b"// multimem" not in ptx
    assert b".text.multicast_sum" in assemble(ptx)[0]


@pytest.mark.parametrize("unit", [unit for unit in units() if ptx_target(unit).cuda == (12, 0)])
def test_code_for_clusters_says_that_its_ptx_was_for_sm_90(assemble, unit):
    virtual_architecture = 0x32  # The third byte of the ELF header's flags.
    assert assemble(for_sm_90(image(unit, "cuda")))[0][virtual_architecture] == 90


@pytest.mark.parametrize("arch", ["sm_70", "sm_80", "sm_90"])
def test_each_level_of_the_recursion_takes_the_stack_that_its_check_counts_on(assemble, arch):
    """Less, and the default stack would do. More, and a healthy GPU would run out."""
    frame = re.search(r"descend\w*\n *(\d+) bytes stack frame", assemble(image("launches", "cuda"), arch)[1])
    assert 4 * _FRAME_WORDS <= int(frame[1]) <= _FRAME_SIZE


@pytest.mark.parametrize(
    ("unit", "arch"),
    [("tensor", "sm_80"), ("tensor_fp8", "sm_89")]
    + [(unit, arch) for unit in ("tensor", "tensor_fp8") for arch in ("sm_90", "sm_100", "sm_120")],
)
def test_the_shipped_tensor_kernels_assemble_without_a_spill(assemble, unit, arch):
    log = assemble(image(unit, "cuda"), arch, "ptxas-new")[1]
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * len(signatures(unit))


@pytest.mark.parametrize(("arch", "part"), [("sm_90", "ptxas"), ("sm_100", "ptxas-new"), ("sm_120", "ptxas-new")])
def test_the_dependent_kernels_release_before_they_store_and_wait_before_they_load(assemble, arch, part):
    ptx = image("dependent", "cuda")
    steps = re.findall(rb"(?m)^\s*(griddepcontrol\.\w+|(?:ld|st)\.\S*global)", ptx)
    first, second = steps[: (split := steps.index(b"griddepcontrol.wait"))], steps[split + 1 :]
    assert first == [b"griddepcontrol.launch_dependents", b"st.global", b"st.global"]
    assert second == [b"ld.volatile.global", b"st.global"]
    assert b".text.copy_after_wait" in assemble(ptx, arch, part)[0]
