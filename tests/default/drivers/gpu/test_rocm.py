"""The ROCm version comes from the first source that answers."""

import subprocess

import pytest

from hva.drivers.gpu import libraries
from hva.drivers.gpu.detect import find_rocm
from hva.drivers.gpu.hipcuda.driver import Driver
from hva.drivers.library import Library

RUNTIME = "int hipRuntimeGetVersion(int *version) { *version = 60342134; return 0; }"
VERSIONS = {"loaded": "6.3.3-74\n", "chosen": "7.0.2\n", "default": "6.4.1-83\n"}


@pytest.mark.parametrize(
    ("trees", "loads", "expected"),
    [
        (["loaded", "chosen", "default"], True, ("6.3.3", "loaded", "runtime_info")),
        (["chosen", "default"], True, ("7.0.2", "chosen", "rocm_path")),
        (["default"], True, ("6.3.42134", "loaded", "hip_runtime")),
        (["default"], False, ("6.4.1", "default", "opt_rocm")),
        ([], False, (None, None, "none")),
    ],
)
def test_the_sources_are_asked_in_order(tmp_path, monkeypatch, trees, loads, expected):
    for tree in trees:
        (tmp_path / tree / ".info").mkdir(parents=True)
        (tmp_path / tree / ".info/version").write_text(VERSIONS[tree])
    file = tmp_path / "loaded/lib/libamdhip64.so.6"
    if loads:
        file.parent.mkdir(parents=True)
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", file], input=RUNTIME, text=True, check=True)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "chosen"))
    monkeypatch.setattr(libraries, "DEFAULT_ROCM", tmp_path / "default")

    version, tree, source = expected
    found = find_rocm(Driver("hip", Library([str(file)], "HVA_UNSET").address_of))
    assert found == (version, tree and str(tmp_path / tree), source)
