import os

import msgspec
import pytest

from hva.drivers.linux import Record, records_in
from hva.drivers.nvml import Nvml
from hva.kit.host.questions import KERNEL_LOG, NVML, KernelLog, device_lines
from hva.machine.snapshot import answer_path
from support.host import answer, bridges, healthy, judge, nvml_says

CHECKS = ("kernel_has_logged_no_device_errors", "host_has_had_no_machine_checks")
SWITCH = "0000:f2:00.0"
XID = "NVRM: Xid (PCI:{slot}): "
SXID = f"nvidia-nvswitch2: SXid (PCI:{SWITCH}): "
RELOAD = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  570.86.15"
WANTS_RESET = XID + "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
AMD = "amdgpu {gpu}: amdgpu: "
MLX5 = "mlx5_core {nic}: poll_health:819:(pid 0): "
FATAL_AER = "pcieport {bridge}: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer, (Receiver ID)"
UE = "EDAC MC1: 1 UE memory read error on CPU_SrcID#0_MC#1_Chan#0_DIMM#0 (channel:0 slot:0 page:0x2a offset:0x0)"


def kept(lines):
    return device_lines([Record(number, line) for number, line in enumerate(lines)])


def logged(tree, *lines, **config):
    """What the two checks find, where GPU 1 is `gpu`, mlx5_1 is `nic`, and the NVSwitch is `switch`."""
    gpu, nic = tree.gpus[1], tree.nics["mlx5_1"]
    bridge = max((each for each in bridges(tree) if gpu.folder.startswith(f"{each}/")), key=len).rpartition("/")[2]
    places = {"gpu": gpu.bdf, "slot": gpu.bdf[:-2], "short": gpu.bdf[5:], "nic": nic.bdf, "bridge": bridge}
    answer(tree, KERNEL_LOG, kept(line.format(**places) for line in lines))
    names = {f"GPU {gpu.bdf}": "gpu", "mlx5_1": "nic", f"NVSwitch {SWITCH}": "switch", "": "host"}
    results = judge(tree, **config).results
    findings = [(each.part.partition("/")[2], each) for check in CHECKS for each in results[check].findings]
    return {(names.get(part, part), each.cause, each.severity) for part, each in findings}


def without_nvml():
    tree = healthy("nvidia")
    answer(tree, NVML, Nvml(error="LIBRARY_NOT_FOUND"))
    return tree


@pytest.mark.parametrize(
    ("line", "cause", "sign"),
    [
        (XID + "48, pid=8, name=a, An uncorrectable DBE", "gpu-memory-error-logged", {"uncorrected_errors": 1}),
        ("NVRM: Xid (PCI:{slot} GPU-I:05): 95, Uncontained", "gpu-memory-error-logged", {"repair_pending": True}),
        (XID + "64, Row Remapper Error", "gpu-memory-repair-failed", {"repair_failed": True}),
        (XID + "74, NVLink: fatal error detected on link 3", "nvlink-error-logged", {"active_links": 17}),
        (XID + "149, NETIR_LINK_EVT Fatal XC0 i0 Link 08 (0x004505c6)", "nvlink-error-logged", {"active_links": 0}),
        (XID + "79, pid='<unknown>', name=<unknown>, GPU has fallen off", "gpu-off-bus", {"error": "GPU_IS_LOST"}),
        (r"NVRM: The NVIDIA GPU {gpu}\x0aNVRM: has\x0aNVRM: fallen off the bus", "gpu-off-bus", {"error": "UNKNOWN"}),
        (XID + "119, Timeout after 6s of waiting for RPC response", "gpu-firmware-hung", {"error": "RESET_REQUIRED"}),
        ("NVRM: GPU {gpu}: RmInitAdapter failed! (0x62:0x40:1860)", "gpu-start-failed", {"error": "NOT_FOUND"}),
        (WANTS_RESET, "gpu-needs-reset", {"recovery_action": 1}),
        (FATAL_AER, "pcie-link-failed", {"error": "GPU_IS_LOST"}),
    ],
)  # fmt: skip
def test_a_fatal_error_fails_the_gate_unless_the_gpu_shows_that_it_is_over(line, cause, sign):
    tree = healthy("nvidia")
    nvml_says(tree, {1: {"recovery_action": 0}})
    assert logged(tree, line) == {("gpu", cause, "warning")}
    nvml_says(tree, {1: sign})
    assert logged(tree, line) == logged(tree, line, RELOAD) == {("gpu", cause, "error")}
    # NVIDIA's driver logs no reset, but the log is of this boot.
    lasts = cause in ("gpu-memory-repair-failed", "gpu-off-bus", "pcie-link-failed")
    assert logged(blind := without_nvml(), line) == {("gpu", cause, "error" if lasts else "warning")}
    assert judge(blind).results[CHECKS[0]].outcome == ("fail" if lasts else "na")


@pytest.mark.parametrize(
    ("lines", "severity"),
    [
        ((XID + "79, fallen", RELOAD), "warning"),
        ((RELOAD, XID + "79, fallen"), "error"),
        ((XID + "79, fallen", RELOAD, XID + "54, no power"), "error"),
        ((XID + "64, Row Remapper Error", RELOAD), "error"),
        ((WANTS_RESET, XID + "154, GPU recovery action changed from 0x4 (Drain and Reset) to 0x0 (None)"), "warning"),
        ((FATAL_AER, "pcieport {bridge}: AER: device recovery successful"), "warning"),
        ((XID + "79, fallen", "pcieport {bridge}: AER: device recovery successful"), "error"),
        (("pcieport {bridge}: pciehp: Slot(3): Link Down", "pcieport {bridge}: pciehp: Slot(3): Link Up"), "warning"),
    ],
)  # fmt: skip
def test_where_the_gpu_can_not_be_asked_only_a_later_line_clears_an_error(lines, severity):
    assert [(part, found) for part, _, found in logged(without_nvml(), *lines)] == [("gpu", severity)]


@pytest.mark.parametrize(
    "line",
    [
        *(f"{XID}{number}, pid=1, name=python, Ch 00000008" for number in (13, 31, 43, 45, 69, 137)),
        XID + "45, pid=1, name=python, Ch 00000008 caused by previous Xid 48",
        "NVRM: Xid (PCI:0000:ee:00): 48, of a GPU that this host lacks",
        SXID + "22013, Non-fatal, Link 57 Minion Link DLREQ interrupt",
        SXID + "12028, Severity 0 Engine instance 41 Sub-engine instance 00",
        "NVRM: GPU at PCI:{slot}: GPU-1234",
        AMD + "[gfxhub0] retry page fault (src_id:0 ring:0 vmid:3 pasid:32770)",
        AMD + "ring gfx timeout, but soft recovered",
        AMD + "3 correctable hardware errors detected in umc block",
        AMD + "0 uncorrectable hardware errors detected in umc block",
        "mlx5_core {nic}: firmware version: 28.43.1014",
        "mlx5_core {nic}: Port module event: module 0, Cable plugged",
        "pcieport {bridge}: AER: enabled with IRQ 35",
        "pcieport {bridge}: DPC: error containment capabilities: Int Msg #0, RPExt+ PoisonedTLP+",
        "pcieport {bridge}: pciehp: Slot(3): Link Down/Up ignored (recovered by DPC)",
        "pcieport {bridge}: PCIe Bus Error: severity=Correctable, type=Physical Layer, (Receiver ID)",
        "pcieport 0000:ee:01.0: AER: Uncorrected (Fatal) error received: 0000:ef:00.0",
        "DMAR: [DMA Read PASID 0x2] Request device [{short}] fault addr 0x1000 [fault reason 0x3a]",
        "DMAR: [DMA Read NO_PASID] Request device [ee:00.0] fault addr 0x1000 [fault reason 0x06]",
        "EDAC MC0: Giving out device to module skx_edac controller Skylake Socket#0 IMC#0",
        "mce: CPU0: Thermal monitoring enabled (TM1)",
    ],
)
def test_a_programs_own_fault_and_mere_news_are_nothing(line):
    assert logged(without_nvml(), line) == set()


@pytest.mark.parametrize(
    ("line", "part", "cause"),
    [
        (XID + "94, Contained: SM (0x1). RST: No, D-RST: No", "gpu", "gpu-memory-wearing"),
        (XID + "145, RLW_REMAP Nonfatal XC0 i0 Link 00 (0x00000004)", "gpu", "gpu-errors-logged"),
        (XID + "999, of a later driver", "gpu", "gpu-errors-logged"),
        (SXID + "12028, Non-fatal, Link 32 egress non-posted PRIV error (First)", "switch", "nvswitch-errors-logged"),
        (MLX5 + "Health issue observed, firmware internal error, severity(3) ERROR:", "nic", "nic-errors-logged"),
        (MLX5 + "Detected insufficient power on the PCIe slot (27W).", "nic", "nic-hot-or-underpowered"),
        (MLX5 + "Port module event[error]: module 0, Cable error, Unknown identifier", "nic", "nic-cable-error"),
        ("pcieport 0000:ee:01.0: AER: Uncorrected (Non-Fatal) error received: {gpu}", "gpu", "pcie-errors"),
        ("DMAR: [DMA Write NO_PASID] Request device [{short}] fault addr 0x1000", "gpu", "iommu-faults"),
        ("DMAR: [DMA Write] Request device [{short}] PASID ffffffff fault addr 1000", "gpu", "iommu-faults"),
        ("AMD-Vi: Event logged [IO_PAGE_FAULT device={nic} domain=0x0011 address=0x7c0]", "nic", "iommu-faults"),
        ("arm-smmu-v3 arm-smmu-v3.0: event: F_TRANSLATION client: {nic} sid: 0x1 ssid: 0x0", "nic", "iommu-faults"),
        ("arm-smmu-v3 arm-smmu-v3.0.auto: event 0x10 received:", "host", "iommu-faults"),
        ("mce: [Hardware Error]: Machine check events logged", "host", "hardware-errors-corrected"),
        ("[Hardware Error]: CPU 3: Machine Check: 0 Bank 7: 9c00004001010091", "host", "hardware-errors-corrected"),
        ("mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 5: be00000000800400", "host", "machine-check"),
        ("Memory failure: 0x2a: recovery action for dirty LRU page: Recovered", "host", "host-memory-errors"),
    ],
)  # fmt: skip
def test_an_error_that_leaves_its_part_usable_warns(line, part, cause):
    assert logged(without_nvml(), line) == {(part, cause, "warning")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("20034, Fatal, Link 30 LTSSM Fault Up", "nvswitch-link-failed"),
        ("23001, Fatal, Link 02 ingress SRC-VC buffer overflow", "nvswitch-failed"),
        ("10006, TSENSE OVERT Threshold reached. Shutting Down", "nvswitch-failed"),
    ],
)
def test_the_gpus_links_tell_whether_an_nvswitch_is_still_broken(text, cause):
    tree = healthy("nvidia")
    assert logged(tree, SXID + text) == {("switch", cause, "warning")}
    for changes in ({2: {"active_links": 17}}, {number: {"active_links": 13, "down_links": 5} for number in range(4)}):
        nvml_says(tree, changes)
        assert logged(tree, SXID + text) == {("switch", cause, "error")}
    takes_a_reboot = cause == "nvswitch-failed"
    assert logged(without_nvml(), SXID + text) == {("switch", cause, "error" if takes_a_reboot else "warning")}
    probed = f"nvidia-nvswitch: Probing device {SWITCH}, Vendor Id = 0x10de"
    assert logged(without_nvml(), SXID + text, probed) == {("switch", cause, "warning")}


def test_links_that_a_vm_was_never_given_show_no_old_error():
    tree = healthy("nvidia")
    tree.put("/proc", cpuinfo="flags\t: hypervisor")
    nvml_says(tree, {number: {"active_links": 0, "down_links": 18} for number in range(4)})
    found = logged(tree, XID + "74, NVLink: fatal error", SXID + "20034, Fatal, Link 30 LTSSM Fault Up")
    assert found == {("gpu", "nvlink-error-logged", "warning"), ("switch", "nvswitch-link-failed", "warning")}


def test_a_deferred_error_is_an_uncorrected_one():
    tree, line = healthy(), AMD + "socket: 1, die: 0, 40 new deferred hardware errors detected in umc block"
    assert logged(tree, line.replace("40", "0")) == set()
    tree.put(f"{tree.gpus[1].folder}/ras", umc_err_count="ue: 0\nce: 0\nde: 40")
    assert logged(tree, line) == {("gpu", "amd-ras-error-logged", "error")}
    assert (f"GPU {tree.gpus[1].bdf}", "gpu-uncorrectable-errors", "error") in judge(tree).found


def test_a_gpu_that_fell_off_the_bus_is_named_although_it_is_gone():
    line = "NVRM: Xid (PCI:0000:ee:00): 79, GPU has fallen off the bus."
    assert logged(healthy("nvidia"), line) == {("GPU 0000:ee:00.0", "gpu-off-bus", "error")}
    assert logged(healthy("nvidia", CUDA_VISIBLE_DEVICES="0"), line, XID + "79, of a GPU that is withheld") == set()


def test_amdgpu_says_itself_how_a_reset_ended():
    begin = AMD + "GPU reset begin!"
    assert logged(healthy(), begin) == {("gpu", "amd-gpu-hung", "error")}
    assert logged(healthy(), begin, AMD + "GPU reset(1) succeeded!") == {("gpu", "amd-gpu-hung", "warning")}
    resumed, failed = AMD + "GPU reset succeeded, trying to resume", AMD + "GPU reset(1) failed"
    assert ("gpu", "amd-gpu-reset-failed", "error") in logged(healthy(), begin, resumed, failed)


@pytest.mark.parametrize("name", ["umc_err_count", "aca_umc"])
def test_an_uncorrectable_error_that_amdgpu_still_counts_fails_the_gate(name):
    tree, line = healthy(), AMD + "socket: 1, die: 0, 2 new uncorrectable hardware errors detected in umc block"
    assert logged(tree, line) == {("gpu", "amd-ras-error-logged", "warning")}
    tree.remove(f"{tree.gpus[1].folder}/ras/umc_err_count")
    tree.put(f"{tree.gpus[1].folder}/ras", **{name: "ue: 2\nce: 0\nde: 0"})
    assert logged(tree, line, AMD + "GPU reset(1) succeeded!") == {("gpu", "amd-ras-error-logged", "error")}
    judged = judge(tree)
    assert (f"GPU {tree.gpus[1].bdf}", "gpu-uncorrectable-errors", "error") in judged.found
    assert not any("nvidia" in each.remedy for each in judged.findings)


def test_a_nic_that_its_driver_has_not_recovered_fails_the_gate_if_jobs_need_it():
    stopped, cause = MLX5 + "Fatal error 1 detected", "nic-firmware-failed"
    assert logged(healthy(), stopped) == {("nic", cause, "error")}
    assert logged(healthy(), stopped, MLX5 + "health recovery succeeded") == {("nic", cause, "warning")}
    assert logged(healthy(), stopped, ignore_nics=("mlx5_1",)) == {("nic", cause, "warning")}


@pytest.mark.parametrize("syndrome", ["0x7: irisc not responding", "0x8: unrecoverable hardware error"])
def test_a_firmware_that_has_crashed_fails_the_gate_until_it_is_reset_although_its_port_stays_up(syndrome):
    crashed, cause = MLX5 + f"synd {syndrome}", "nic-firmware-failed"
    assert logged(healthy(), crashed) == {("nic", cause, "error")}
    assert logged(healthy(), crashed, MLX5 + "firmware version: 28.43.1014") == {("nic", cause, "warning")}


def test_a_message_of_several_lines_reads_as_one():
    reader, writer = os.pipe()
    os.write(writer, b"3,7,1000,-;NVRM: The GPU\\x0aNVRM: has fallen off the bus\n SUBSYSTEM=pci\n")
    os.close(writer)
    with open(reader):  # noqa: PTH123
        assert list(records_in(reader)) == [Record(7, "NVRM: The GPU NVRM: has fallen off the bus")]


def test_a_port_that_is_down_still_shows_its_firmwares_error_unless_the_driver_has_recovered():
    tree, stalled = healthy(), "ionic {nic}: FW heartbeat stalled at 1234"
    tree.port("mlx5_1", state="1: DOWN")
    assert logged(tree, stalled) == {("nic", "nic-firmware-failed", "error")}
    assert logged(tree, stalled, "ionic {nic}: FW heartbeat restored") == {("nic", "nic-firmware-failed", "warning")}


def test_a_card_that_lost_its_rdma_device_is_named_by_its_address():
    tree = healthy()
    tree.remove("/sys/class/infiniband/mlx5_1")
    expected = (f"NIC {tree.nics['mlx5_1'].bdf}", "nic-firmware-failed", "warning")
    assert logged(tree, MLX5 + "health recovery failed") == {expected}


@pytest.mark.parametrize(
    "line",
    [
        "bnxt_en {nic} eth1: Fatal firmware reset event, data1: 0x201, data2: 0x0, min wait 0 ms, max wait 6000 ms",
        "ionic {nic}: FW heartbeat stalled at 1234",
        "ice {nic} irdma1: HMC Error",
        "efa {nic} rdmap16s27: Admin queue is closed",
    ],
)
def test_a_port_that_is_active_again_has_got_over_its_firmwares_error(line):
    assert logged(healthy(), line) == {("nic", "nic-firmware-failed", "warning")}


def test_uncorrected_host_memory_errors_fail_the_gate_while_edac_counts_them():
    tree, broken = healthy(), {("host", "host-memory-errors", "error")}
    assert logged(tree, UE) == broken
    tree.put("/sys/devices/system/edac/mc/mc1", ue_count=0)
    assert logged(tree, UE) == {("host", "host-memory-errors", "warning")}
    tree.put("/sys/devices/system/edac/mc/mc1", ue_count=1)
    assert logged(tree) == broken


def test_a_flood_of_other_lines_does_not_push_a_fatal_one_out():
    flood = [XID + "92, High single-bit ECC error rate", XID + "31, pid=1"] * 2000
    assert ("gpu", "gpu-off-bus", "error") in logged(without_nvml(), XID + "79, fallen", *flood)


def test_a_snapshot_keeps_only_lines_about_devices():
    fatal = "NVRM: Xid (PCI:0000:01:00): 48, DBE"
    private = ["audit: type=1400 user=alice", "python[12]: segfault at 0", "NVRM: Xid (PCI:0000:01:00): 13, name=a"]
    assert kept([*private, fatal]) == KernelLog(readable=True, lines=(fatal,), every_driver=True)


def test_what_an_older_snapshot_lacks_is_not_covered():
    tree = without_nvml()
    lines = [f"NVRM: Xid (PCI:{tree.gpus[1].bdf[:-2]}): 119, Timeout"]
    tree.files[answer_path("kernel-log")] = msgspec.json.encode({"readable": True, "lines": lines})
    results = judge(tree).results
    assert {results[check].outcome for check in CHECKS} == {"na"}
    assert [(each.cause, each.severity) for each in results[CHECKS[0]].findings] == [("gpu-firmware-hung", "warning")]
    nvml_says(tree, {1: {"error": "RESET_REQUIRED"}})
    assert judge(tree).results[CHECKS[0]].outcome == "fail"
