"""What a real machine is taken to advertise. A simulated GPU answers for the device, a built tree for the kernel."""

import errno
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from hva.checks.gpudirect.visibility import next_nearest
from hva.drivers.errors import DriverError
from hva.drivers.gpu.hipcuda.driver import load
from hva.drivers.gpu.host import Host
from hva.kit.gpudirect import routes, why_unreachable
from hva.kit.needs import lacks_hardware
from hva.machine.gpudirect import is_io_mapping
from hva.placement.fabric import all_rails
from support.gpu import on_gpu
from support.sysfs import node

PEERMEM = {"/sys/module/nvidia_peermem/version": "580"}
AMDKFD = {"/sys/kernel/mm/memory_peers/amdkfd/version": "1"}
CORE_ONLY = {"/proc/kallsyms": "0 T ib_register_peer_memory_client"}
BOTH_HALVES = {"/proc/kallsyms": "0 T ib_register_peer_memory_client\n0 t kfd_init_peer_direct"}
NO_MODULE = "no peer-memory module is loaded"
EPYC = {"/proc/cpuinfo": "processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 25\n"}
TOO_FAR = "mlx5_1 and GPU 0 are on different NUMA nodes"


def built_with(*lines):
    return {"/proc/sys/kernel/osrelease": "6.8", "/boot/config-6.8": "\n".join(lines)}


def hide_numa_node(tree):
    tree.put(tree.nics["mlx5_1"].folder.rsplit("/", 2)[0], numa_node=-1)


class Named(SimpleNamespace):
    def __str__(self):
        return self.device


@pytest.fixture
def ask(monkeypatch):
    def ask(api, question, *, files=None, gpus=2, nic=0, vendor=0x02C9, dmabuf=True, change=None, sim=False, **environ):
        tree, answers = node(gpus, "amd" if api == "hip" else "nvidia", **environ), []
        if change:
            change(tree)
        host = Host()
        host.files = lambda: tree.root().changed(files or {})
        if not sim:
            monkeypatch.setattr(load(f"sim-{api}"), "host", host)
        monkeypatch.setattr(routes, "warm", lambda key, make: make())
        monkeypatch.setattr(
            routes, "why_no_dmabuf_registration", lambda _: None if dmabuf else lacks_hardware("old NIC")
        )

        def body(gpu):
            gpu.trial.facts = facts = replace(tree.facts(), runtime=gpu.runtime) if sim else tree.facts()
            gpu.stands_in = sim
            gpu.device, rail = facts.runtime.devices[0], all_rails(facts.topology)[nic]
            port = Named(device=rail.nic.name, limits=SimpleNamespace(vendor_id=vendor))
            answers.append(question(gpu, SimpleNamespace(port=port, sysfs=rail)))

        result = on_gpu(f"sim-{api}", body)
        assert result.outcome == "pass", result
        return answers[0]

    return ask


@pytest.mark.parametrize(
    ("api", "memory", "route", "machine", "reason"),
    [
        ("cuda", "device", "regmr", {"files": PEERMEM}, None),
        ("cuda", "device", "regmr", {"files": AMDKFD | BOTH_HALVES}, NO_MODULE),
        ("hip", "finegrain", "regmr", {"files": AMDKFD}, None),
        ("hip", "device", "regmr", {"files": BOTH_HALVES}, None),
        ("hip", "device", "regmr", {"files": CORE_ONLY}, NO_MODULE),
        ("hip", "managed", "regmr", {}, None),
        ("cuda", "host_wc", "regmr", {}, None),
        ("cuda", "managed", "regmr", {"files": PEERMEM}, "no RDMA on managed memory"),
        ("hip", "device", "dmabuf_v1", {}, None),
        ("hip", "device", "dmabuf_v1", {"files": built_with("CONFIG_PCI_P2PDMA=y")}, None),
        ("hip", "device", "dmabuf_v1", {"files": built_with("CONFIG_PCI=y")}, "without CONFIG_PCI_P2PDMA"),
        (
            "hip",
            "device",
            "dmabuf_v2_pcie",
            {"files": built_with("CONFIG_PCI_P2PDMA=y", "# CONFIG_DMABUF_MOVE_NOTIFY is not set")},
            "without CONFIG_DMABUF_MOVE_NOTIFY",
        ),
        ("cuda", "device", "dmabuf_v2_pcie", {}, None),
        ("cuda", "device", "dmabuf_v2_pcie", {"nic": 1, "gpus": 4}, "no such path over PCIe to GPU 0"),
        ("cuda", "device", None, {"files": PEERMEM, "nic": 1}, TOO_FAR),
        ("hip", "finegrain", "dmabuf_v1", {"nic": 1, "NCCL_NET_GDR_LEVEL": "PHB"}, TOO_FAR),
        ("cuda", "device", None, {"nic": 1, "NCCL_NET_GDR_LEVEL": "SYS"}, None),
        ("cuda", "device", None, {"nic": 1, "NCCL_NET_GDR_LEVEL": "5"}, None),
        ("cuda", "device", None, {"nic": 1, "gpus": 4, "NCCL_NET_GDR_LEVEL": "0"}, None),
        ("hip", "device", None, {"files": EPYC, "nic": 1}, None),
        ("cuda", "device", None, {"nic": 1, "change": hide_numa_node}, None),
        ("cuda", "host_default", "regmr", {"nic": 1}, None),
        ("cuda", "device", None, {}, None),
        ("cuda", "device", None, {"files": PEERMEM, "dmabuf": False}, None),
        ("cuda", "device", None, {"dmabuf": False}, f"old NIC, and {NO_MODULE}"),
        ("cuda", "device", None, {"files": PEERMEM, "vendor": 0xFFFFFF}, "is software"),
    ],
)
def test_a_route_is_advertised_only_where_all_its_parts_are(ask, api, memory, route, machine, reason):
    unmet = ask(api, lambda gpu, nic: why_unreachable(gpu, nic, memory, route), **machine)
    assert unmet is None if reason is None else reason in unmet.reason


@pytest.mark.parametrize(
    ("api", "error", "machine", "excused"),
    [
        ("cuda", errno.EFAULT, {}, True),
        ("hip", errno.EFAULT, {"NCCL_DMABUF_ENABLE": "1"}, True),
        ("cuda", 0, {}, False),
        ("cuda", errno.ENOMEM, {}, False),
        ("cuda", errno.EFAULT, {"vendor": 0x02C9}, False),
        # In these a job would meet the refusal.
        ("cuda", errno.EFAULT, {"dmabuf": False}, False),
        ("cuda", errno.EFAULT, {"NCCL_DMABUF_ENABLE": "0"}, False),
        ("hip", errno.EFAULT, {}, False),
    ],
)
def test_a_nic_may_ignore_the_hosts_peer_memory_only_if_jobs_take_a_dmabuf(ask, api, error, machine, excused):
    def register(address, size):
        if error:
            raise DriverError("ibv_reg_mr", error, errno.errorcode[error])

    def question(gpu, nic):
        nic.register = register
        return why_unreachable(gpu, nic, "device", "regmr")

    unmet = ask(api, question, **{"files": PEERMEM | AMDKFD, "vendor": 0x14E4} | machine)
    assert "takes no peer memory" in unmet.reason if excused else unmet is None


@pytest.mark.parametrize("beside", [0, 1])
def test_data_direct_is_for_the_gpu_under_the_same_root(ask, monkeypatch, beside):
    def question(gpu, nic):
        other = gpu.trial.facts.runtime.devices[beside].bdf
        path = gpu.context.driver.host.files().resolve(f"/sys/bus/pci/devices/{other}").removeprefix("/sys")
        monkeypatch.setattr(routes, "data_direct_path", lambda _: path)
        return why_unreachable(gpu, nic, "device", "data_direct")

    assert (ask("cuda", question) is None) == (beside == 0)


def test_the_other_nic_is_the_next_nearest_if_there_is_one(ask):
    assert ask("hip", next_nearest, gpus=4).nic.name == "mlx5_1"
    assert ask("hip", next_nearest, gpus=1).reason == "no usable NIC is further from the GPU"


def test_the_other_nic_is_no_card_of_another_model_which_may_be_on_another_network(ask):
    other = ask("hip", next_nearest, gpus=4, nic=1, change=lambda tree: tree.nic("front", device=0xA2DC))
    assert other.nic.name == "mlx5_1"


@pytest.mark.parametrize("api", ["hip", "cuda"])
@pytest.mark.parametrize("route", ["regmr", "dmabuf_v1", "dmabuf_v2_pcie"])
def test_the_simulators_own_host_has_each_route_even_for_a_software_nic(ask, api, route):
    def question(gpu, nic):
        nic.register = lambda address, size: None
        return why_unreachable(gpu, nic, "device", route)

    assert ask(api, question, sim=True, nic=1, vendor=0xFFFFFF) is None


def test_the_simulators_own_host_has_a_second_nearest_nic_and_can_lack_peer_memory(ask, monkeypatch):
    assert ask("hip", next_nearest, sim=True).nic.name == "mlx5_1"
    monkeypatch.setenv("HVA_SIM_MACHINE", "no-peer-memory")
    unmet = ask("hip", lambda gpu, nic: why_unreachable(gpu, nic, "device", "regmr"), sim=True)
    assert unmet.reason == NO_MODULE


def test_only_a_mapping_with_the_io_flag_cannot_be_pinned():
    smaps = (
        "1000-3000 rw-s 0 00:05 7 /dev/nvidiactl\nSize: 8 kB\nVmFlags: rd wr io\n3000-4000 rw-p 0 00:00 0\nVmFlags: rd"
    )
    assert [is_io_mapping(smaps, address) for address in (0, 0x2FFF, 0x3000)] == [False, True, False]
