"""Builds machines with fabrics of many shapes, and says what fails on them."""

from hva.model.settings import Config, Settings
from hva.placement.ranks import place_on_each_port
from support.host import equip, judge
from support.sysfs import V1, Slot, Tree

DOWN = {"state": "1: DOWN", "rate": "40 Gb/sec (4X QDR)"}
IB = {"link_layer": "InfiniBand", "gids": {0: ("fe80::5", V1)}}
IB_DOWN = IB | {"state": "1: DOWN", "rate": "10 Gb/sec (4X SDR)"}
IB_INIT = IB | {"state": "2: INIT"}
E810 = {"vendor": 0x8086, "device": 0x159B, "driver": "ice"}
THOR = {"vendor": 0x14E4, "device": 0x1750, "driver": "bnxt_en"}
UNRATED = {"speed": None, "width": None}


def at(gbps):
    return {"rate": f"{gbps} Gb/sec (4X EDR)"}


def add(tree, name, slot=None, port=None, **card):
    nic = tree.nic(name, slot, **card)
    tree.port(name, **(port or {}))
    return nic


def flat(gpus=8, nics=8, port=IB, sockets=2, **environ):
    """A cloud VM: every device is on a root bus."""
    tree = Tree(**environ)
    for index in range(gpus):
        tree.nvidia_gpu(tree.root_bus(sockets * index // gpus), **UNRATED)
    for index in range(nics):
        add(tree, f"mlx5_{index}", tree.root_bus(sockets * index // max(nics, gpus)), port, **UNRATED)
    return tree


def paired(nics=2, ports=1, **environ):
    """Four switches, each with two GPUs and so many cards."""
    tree = Tree(**environ)
    for index in range(4):
        switch = tree.switch(tree.slot(numa=index // 2))
        tree.nvidia_gpu(tree.slot(switch)), tree.nvidia_gpu(tree.slot(switch))
        for card in range(nics):
            slot = tree.slot(switch)
            for function in range(ports):
                tree.nic(f"mlx5_{len(tree.nics)}", slot, bdf=f"0000:e{index}:0{card}.{function}")
    return tree


def beside(tree, gpu):
    return tree.slot(Slot(tree.gpus[gpu].folder.rsplit("/", 2)[0], tree.gpus[gpu].numa))


def unplug(tree, name):
    nic = tree.nics.pop(name)
    (
        tree.remove(nic.folder),
        tree.remove(f"/sys/bus/pci/devices/{nic.bdf}"),
        tree.remove(f"/sys/class/infiniband/{name}"),
    )


def errors(tree, **config):
    vendor = tree.topology().gpus[0].vendor if tree.gpus else "amd"
    return {
        (part, cause) for part, cause, severity in judge(equip(tree, vendor), **config).found if severity == "error"
    }


def swept(tree, **config):
    return [each.hca for each in place_on_each_port(tree.facts(), Settings(config=Config(**config)))]


def names(*numbers):
    return [f"mlx5_{number}" for number in numbers]


def down(*numbers):
    return {(name, "port-down") for name in names(*numbers)}
