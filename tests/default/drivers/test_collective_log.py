"""The lines follow the format strings of NCCL 2.18 to 2.30, RCCL, aws-ofi-nccl and the IBext plugin."""

import pytest
from msgspec.structs import replace

from hva.drivers.collective.log import excerpt, last_warning, read_route
from hva.model.collective import Route


def log(*messages):
    return "".join(f"node1:400:412 [0] NCCL INFO {message}\n" for message in messages)


def warning(text, second=0):
    return f"\n[2025-03-01 10:00:{second % 60:02}] node1:400:{412 + second} [0] misc/socket.cc:49 NCCL WARN {text}\n"


TWO_NICS = "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_3:2/RoCE [RO]; OOB eth0:10.0.0.1<0>"
OVER_IB = Route(network="IB", plugin="", transports=("NET",), nics=("mlx5_3:2",), gpudirect=True)


def test_what_the_log_does_not_say_is_unknown():
    assert read_route("") == read_route("Using network IB\n") == Route()
    assert read_route(log(TWO_NICS, "Using network IB")) == Route(network="IB", plugin="")


@pytest.mark.parametrize(
    "channel",
    [
        "Channel 00/0 : 1[1b000] -> 0[1b000] [receive] via NET/IB/1/GDRDMA",
        "Channel 03/1 : 0[0] -> 9[1] [send] via NET/IB/1(1)/GDRDMA/Shared",
        "Channel 00/0 : 1[0] -> 0[0] [receive] via NET/IB/1/GDRDMA(PCI)",
        "Channel 00/0 : 0[c000] -> 1[c000] [send] via NET/IB/1/GDRDMA comm 0x55d0c0 nRanks 02",
    ],
)
def test_a_channel_names_its_nic_and_gpudirect(channel):
    assert read_route(log(TWO_NICS, "Using network IB", channel)) == OVER_IB


def test_only_receiving_shows_that_gpudirect_is_not_used():
    sent = log(TWO_NICS, "Using network IB", "Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/1")
    assert read_route(sent) == replace(OVER_IB, gpudirect=None)
    route = read_route(sent + log("Channel 00/0 : 1[0] -> 0[0] [receive] via NET/IB/1"))
    assert route == replace(OVER_IB, gpudirect=False, staged_nics=("mlx5_3:2",))
    assert str(route) == "network IB on mlx5_3:2 without GPUDirect"


@pytest.mark.parametrize(
    "merging",
    [
        "NET/IB : Made virtual device [2] name=mlx5_0+mlx5_3 speed=400000 ndevs=2",
        "NET/IB : GPU Direct RDMA Enabled for HCA 2 'mlx5_0+mlx5_3'",
    ],
)
def test_a_merged_device_is_all_its_ports(merging):
    text = log(TWO_NICS, "Using network IB", merging, "Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/2")
    assert read_route(text).nics == ("mlx5_0:1", "mlx5_3:2")


def test_a_data_direct_interface_with_a_rail_and_a_plane_is_its_nics_port():
    text = log("NET/IB : Using [0]mlx5_0_dma:1:3:0/IB ; OOB lo", "Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0")
    assert read_route(text).nics == ("mlx5_0:1",)


def test_a_plugin_that_was_loaded_and_not_taken_is_not_in_the_route():
    route = read_route(
        log(
            "NET/Plugin: Loaded net plugin Libfabric (v10)",
            "Successfully loaded external network plugin libnccl-net.so",
            "NET/Socket : Using [0]eth0:10.0.0.1<0>",
            "Using network Socket",
            "Channel 00/0 : 1[0] -> 0[0] [receive] via NET/Socket/0",
        )
    )
    assert (route.plugin, route.on_sockets, str(route)) == ("", True, "network Socket on eth0")


@pytest.mark.parametrize(("provider", "on_sockets"), [("efa", False), ("tcp;ofi_rxm", True)])
def test_libfabric_has_a_provider_and_a_name_with_a_space(provider, on_sockets):
    route = read_route(
        log(
            f"NET/OFI Selected provider is {provider}, fabric is efa-direct (found 32 nics)",
            "Using network AWS Libfabric",
            "NET/AWS Libfabric : GPU Direct RDMA Enabled for HCA 1 'rdmap16s27'",
            "Channel 00/0 : 1[0] -> 0[0] [receive] via NET/AWS Libfabric/1/GDRDMA",
        )
    )
    assert (route.plugin, route.provider, route.nics) == ("AWS Libfabric", provider, ("rdmap16s27",))
    assert route.on_sockets == on_sockets


def test_the_sharp_plugin_has_the_nics_of_verbs():
    route = read_route(
        log(
            "Plugin Path : /opt/hpcx/lib/libnccl-net.so",
            "NET/IB : Using [0]mlx5_0:1/IB/SHARP [RO]; OOB eth0:10.0.0.1<0>",
            "Using network IBext_v8",
            "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IBext_v8/0/GDRDMA",
            "CollNet 00/0 : 0 [send] via COLLNET/SHARP/0/GDRDMA",
        )
    )
    assert (route.plugin, route.nics) == ("/opt/hpcx/lib/libnccl-net.so", ("mlx5_0:1",))
    assert route.transports == ("NET", "COLLNET")


def test_nvlink_sharp_is_used_only_once_it_is_set_up():
    available = log("NVLS multicast support is available on dev 0", "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read")
    assert read_route(available).nvls is None
    assert str(read_route(available + log("NVLS comm 0x5 headRank 0 nHeads 8"))) == "peer access, NVLink SHARP"
    assert read_route(log("24 coll channels, 24 collnet channels, 0 nvls channels, 32 p2p channels")).nvls is False


def test_an_earlier_communicator_leaves_only_its_list_of_nics():
    earlier = log(TWO_NICS, "Using network IB", "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct")
    assert read_route(earlier).transports == ("SHM",)
    assert (
        read_route(earlier + log("Using network IB", "Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/1/GDRDMA"))
        == OVER_IB
    )


def test_the_last_warning_is_its_message_alone():
    assert last_warning(warning("first") + warning("Connection closed") + log("later")) == "Connection closed"
    assert last_warning(log("fine")) == ""


def test_a_fatal_error_of_rccl_counts_before_its_warnings():
    text = warning("Missing iommu=pt") + "[FATAL ERROR]: HSA_NO_SCRATCH_RECLAIM=1 must be set\n" + log("init.cc -> 2")
    assert last_warning(text) == "HSA_NO_SCRATCH_RECLAIM=1 must be set"


def test_a_pass_keeps_only_warnings_and_repeats_are_folded():
    text = log("start") + "".join(warning(f"peer {n} at 0x7f{n:x}a closed", n) for n in range(3500))
    (line,) = excerpt(text, failed=False).splitlines()
    assert line.endswith("NCCL WARN peer 0 at 0x7f0a closed [and 3499 like it]")
    assert excerpt(log("start"), failed=False) == ""


def test_a_failure_keeps_the_first_and_last_warnings_and_the_end_in_4_kib():
    words = ["".join(chr(ord("g") + int(digit)) for digit in str(number)) * 20 for number in range(2000)]
    text = warning("the cause") + "".join(warning(word) + log(word) for word in words)
    kept = excerpt(text + warning("the effect") + "x" * 100_000 + "\n" + log("the end"), failed=True)
    assert len(kept) <= 4096
    assert "WARN the cause" in kept
    assert "WARN the effect" in kept
    assert kept.endswith("the end")
