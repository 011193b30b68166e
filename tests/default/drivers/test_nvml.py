"""nvidia-ml-py over a stand-in for the library."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from hva.drivers.nvml import Nvml, NvmlGpu
from hva.model.occupancy import Occupancy

ADDRESSES = [f"0000:0{bus}:00.0" for bus in (1, 2, 3)]
ALL = [*ADDRESSES, "0000:04:00.0"]
GRACE, WORN, HOPPER, MUTE = (f"0000:0{bus}:00.0" for bus in (5, 6, 7, 8))
OLD_COUNTERS = {"NVLink CRC errors": 38 + 45, "NVLink replays": 52, "NVLink recoveries": 59}
HOPPER_COUNTERS = {"NVLink CRC errors": 163, "NVLink replays": 161, "NVLink recoveries": 162}
WORN_COUNTERS = {"NVLink symbol errors": 1 << 33, "NVLink recoveries": 2, "NVLink failed recoveries": 1}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("stand_in_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def call(function, addresses, environ):
    code = f"import msgspec, hva.drivers.nvml as n; print(msgspec.json.encode(n.{function}({addresses})).decode())"
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | environ)


def read(addresses=ALL, **environ):
    return msgspec.json.decode(call("read_nvml", addresses, environ), type=Nvml)


def test_each_gpu_is_read_and_what_it_does_not_support_is_unknown(library):
    linked = {"active_links": 12, "down_links": 0, "clock_events": 0x4, "fabric_state": 3, "fabric_clique": ""}
    assert list(read(**library).gpus.values()) == [
        NvmlGpu(repair_pending=False, repair_failed=False, **linked),
        NvmlGpu(
            serial="1654123000002",
            uncorrected_errors=4,
            repair_pending=True,
            repair_failed=False,
            active_links=7,
            down_links=5,
            link_errors=OLD_COUNTERS,
            clock_events=0x48,
            fabric_state=2,
            fabric_clique="",
        ),
        NvmlGpu(error="GPU_IS_LOST"),
        NvmlGpu(error="RESET_REQUIRED", **linked),
    ]


def test_a_newer_driver_tells_more(library):
    sound, worn = read([GRACE, WORN], **library).gpus.values()
    assert sound == NvmlGpu(
        recovery_action=0,
        mig_mode=False,
        ecc_enabled=True,
        uncorrected_sram_errors=0,
        sram_threshold_exceeded=False,
        unrepairable=False,
        repair_pending=False,
        repair_failed=False,
        active_links=12,
        down_links=0,
        link_errors=dict.fromkeys(WORN_COUNTERS, 0),
        clock_events=0x4,
        fabric_state=3,
        fabric_health=0x1AA,
        fabric_clique=f"{0xC3:032x}.4026",
    )
    assert worn == replace(
        sound,
        recovery_action=4,
        uncorrected_sram_errors=3,
        sram_threshold_exceeded=True,
        unrepairable=True,
        repair_pending=True,
        active_links=9,
        down_links=3,
        link_errors=WORN_COUNTERS,
        fabric_health=0x1A9,
    )
    assert (sound.shows_a_fault, worn.shows_a_fault) == (False, True)


def test_the_modes_in_force_are_read_and_a_cluster_of_zeros_is_no_clique(library):
    gpu = read([HOPPER], **library).gpus[HOPPER]
    assert (gpu.mig_mode, gpu.ecc_enabled, gpu.fabric_clique) == (True, False, "")


def test_links_that_cannot_be_read_are_not_down_and_a_refused_gpu_has_no_fabric_health(library):
    gpu = read([MUTE], **library).gpus[MUTE]
    assert (gpu.active_links, gpu.down_links) == (None, None)
    assert (gpu.fabric_status, gpu.fabric_health, gpu.fabric_clique) == (23, None, "")


def test_the_counters_of_each_generation_are_read_without_asking_each_link_for_its_state(library):
    printed = call("read_nvml_counters", [*ADDRESSES, WORN, HOPPER], library | {"NVML_STALLS": "1"})
    sick = {"uncorrected ECC errors": 4} | OLD_COUNTERS
    assert list(msgspec.json.decode(printed).values()) == [{}, sick, {}, WORN_COUNTERS, HOPPER_COUNTERS]


def test_reading_the_counters_learns_the_serials_too(library):
    script = f"import hva.drivers.nvml as n; n.read_nvml_counters({ADDRESSES}); "
    script += "print([label.serial for label in n.KNOWN_LABELS.values()])"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | library, text=True)
    assert printed == "['', '1654123000002']\n"


def test_a_pair_is_rated_by_the_nvlinks_that_can_join_it(library):
    script = f"import hva.drivers.nvml as n; a = {ADDRESSES}; print(n.nvlink_between(*a[:2]), n.nvlink_between(*a[1:]))"
    script += "; print(n.nvlinks_to_all(a[0], a[1:2]), n.nvlinks_to_all(a[2], a[:2]))"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | library, text=True)
    assert printed == "Link(name='NVLink x6', rate=150.0, reach=None) None\n" * 2


def test_a_library_that_does_not_start_gives_the_name_of_its_error(library):
    assert read(**library, NVML_INIT_ERROR="18") == Nvml(error="LIB_RM_VERSION_MISMATCH")


def occupancy(library, addresses):
    code = f"""if True:
        import sys, msgspec
        from hva.model.facts import GpuRuntime, HostFacts, RuntimeGpu
        from hva.model.settings import Config
        from hva.agent.occupancy import read_occupancy
        runtime = GpuRuntime(backend="cuda", devices=[RuntimeGpu(name="", bdf=bdf) for bdf in {addresses}])
        found = read_occupancy(HostFacts(name="h", runtime=runtime), range(3), Config(busy_settle_s=0))
        sys.stdout.buffer.write(msgspec.json.encode(found))
    """
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | library)
    return msgspec.json.decode(output, type=Occupancy)


def test_a_gpu_that_is_a_numa_node_is_busy_only_by_the_memory_of_its_processes(library):
    found = occupancy(library, [GRACE, WORN, HOPPER])
    assert (list(found.busy), found.unknown) == ([1, 2], ())
    assert "5.0 GiB in use" in found.busy[1]
    assert "6.0 GiB in use" in found.busy[2]


def test_a_gpu_in_use_is_busy_and_one_that_cannot_be_asked_is_unknown(library):
    found = occupancy(library, ADDRESSES)
    assert (list(found.busy), found.unknown) == ([1], (2,))
    assert found.busy[1].startswith("93% utilisation, 6.0 GiB in use, by ")
    assert found.busy[1].endswith("pid 4194305")


def test_a_call_that_stalls_is_named(library, hva):
    source = f"""
        from hva import check
        from hva.drivers.nvml import read_nvml

        @check(category="site/nvml", timeout_s=1.5)
        def stalls(): read_nvml({ADDRESSES})
    """
    run = hva.site(source, "--backend", "sim-cuda", "--set", "rerun_failed=false", env=library | {"NVML_STALLS": 1})
    assert "nvmlDeviceGetNvLinkState" in run.checks["stalls"]["reason"]


def test_a_gpu_that_has_joined_tells_its_number_and_rack_even_in_a_cluster_of_zeros(library):
    assert msgspec.json.decode(call("read_fabric_places", [GRACE, HOPPER, MUTE], library)) == {
        GRACE: [f"{0xC3:032x}", 4026, "1821024180012"],
        HOPPER: ["0" * 32, 4026, ""],
    }
