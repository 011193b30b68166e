"""Every declaration of a GPU library, against the vendor's own headers."""

from importlib import import_module
from pathlib import Path

import pytest

import hva.drivers.gpu
from hva.drivers.gpu import hsa, tables
from hva.drivers.gpu.kernels import hiprtc
from hva.drivers.gpu.opencl import api as opencl
from hva.drivers.table import Entry
from support.headers import Header, compare, declarations, gpu_header
from support.toolchain import BEYOND_THE_HEADERS, fetched

# The fetched headers: their vendor, their folder and their version.
RELEASES = [("hip", "hip6", (6, 1)), ("hip", "hip7", (7, 1)), ("cuda", "cuda12", (12, 9)), ("cuda", "cuda13", (13, 0))]
VERSION_MACROS = {
    "hip": lambda major, minor: {"HIP_VERSION_MAJOR": major, "HIP_VERSION_MINOR": minor},
    "cuda": lambda major, minor: {"CUDA_VERSION": major * 1000 + minor * 10},
}


def is_in(declared, version):
    until = getattr(declared, "until", None)
    return declared.since <= version and (until is None or version < until)


def later_fields(declared, version):
    return {
        f"{layout.ctype.__name__}.{name}"
        for layout in declared
        for name, since in (getattr(layout, "fields_since", None) or {}).items()
        if since > version
    }


@pytest.mark.parametrize(("vendor", "folder", "version"), RELEASES, ids=[folder for _, folder, _ in RELEASES])
def test_hip_and_cuda_tables_match_the_header(vendor, folder, version):
    declared = [each for each in tables.declarations(vendor) if is_in(each, version)]
    found = declarations(declared)
    found.constants += [(each.name, each.value) for each in declared if isinstance(each, tables.Constant)]
    found.constants += VERSION_MACROS[vendor](*version).items()
    assert found.functions
    assert found.structs
    absent = later_fields(declared, version)
    differences = compare(found, gpu_header(vendor, folder))
    assert [each for each in differences if ".".join(each.name.split(".")[:2]) not in absent] == []


@pytest.mark.parametrize("vendor", ["hip", "cuda"])
def test_no_declaration_is_dated_out_of_every_header(vendor):
    versions = [version for owner, _, version in RELEASES if owner == vendor]
    undated = [each for each in tables.declarations(vendor) if not any(is_in(each, at) for at in versions)]
    assert [each for each in undated if getattr(each, "name", None) not in BEYOND_THE_HEADERS] == []


def test_the_hsa_table_matches_the_header():
    header = Header(["hsa/hsa.h", "hsa/hsa_ext_amd.h"], [f"-I{fetched('rocm')}/include"])
    differences = compare(declarations(hsa, prefixes=["HSA_"]), header)
    assert [each for each in differences if each.theirs is not None or each.name not in BEYOND_THE_HEADERS] == []


def test_the_hiprtc_table_matches_the_header():
    # Only the HIP 6 headers include hiprtc's.
    assert compare(declarations(hiprtc.entries("hiprtc", "Code")), gpu_header("hip", "hip6", "hip/hiprtc.h")) == []


def test_the_nvrtc_table_matches_the_header():
    assert compare(declarations(hiprtc.entries("nvrtc", "PTX")), gpu_header("cuda", "nvrtc-headers", "nvrtc.h")) == []


def test_the_opencl_table_matches_the_khronos_header():
    found = declarations(opencl, prefixes=["CL_"])
    assert found.functions
    assert found.structs
    assert found.constants
    assert compare(found, Header(["CL/cl.h", "CL/cl_ext.h"], ["-DCL_TARGET_OPENCL_VERSION=300"])) == []


def test_no_module_declares_a_function_that_escapes_these_comparisons():
    folder = Path(hva.drivers.gpu.__file__).parent
    names = [".".join(file.relative_to(folder).with_suffix("").parts) for file in folder.rglob("*.py")]
    modules = [
        import_module(f"hva.drivers.gpu.{name}".removesuffix(".__init__")) for name in names if "__main__" not in name
    ]
    compared = declarations(opencl, hsa, tables.declarations("hip"), tables.declarations("cuda")).functions
    assert {each.symbol for each in declarations(*modules).functions} == {each.symbol for each in compared}


@pytest.mark.parametrize(
    ("vendor", "folder", "old"), [("cuda", "cuda13", "cuMemAlloc"), ("hip", "hip7", "hipGetDeviceProperties")]
)
def test_binding_a_symbol_that_keeps_an_old_layout_is_found(vendor, folder, old):
    [difference] = compare(declarations(Entry("old", old, [])), gpu_header(vendor, folder))
    assert difference.aspect == "symbol"
    assert difference.theirs in (f"{old}_v2", f"{old}R0600")
