"""The test double of NCCL, through its C function pointers. Each rank has a simulator of its own."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_void_p

import numpy as np
import pytest

from hva.drivers.errors import LibraryError
from hva.drivers.gpu.sim.nccl.double import Double, UniqueId
from hva.drivers.gpu.sim.nccl.double_log import Code
from hva.drivers.gpu.sim.status import Status
from support.sim import Sim, status_of

BYTE, INT32, FLOAT32, BFLOAT16 = 1, 2, 7, 9


class Rank:
    def __init__(self, api, gpu, host, environment):
        self.sim, self.gpu, self.comm = Sim(api), gpu, c_void_p()
        self.sim.use(gpu)
        self.stream = self.sim.stream()
        self.double = Double(self.sim.simulator.driver, host, environment)

    def call(self, symbol, *args):
        return ctypes.CFUNCTYPE(c_int, *[c_void_p] * len(args))(self.double.address_of(symbol))(*args)

    def queue(self, symbol, *args):
        addresses = [arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in args]
        return self.call(symbol, *addresses, self.comm, self.stream)

    def join(self, ranks, unique, rank):
        self.sim.use(self.gpu)
        init = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, UniqueId, c_int)(self.double.address_of("ncclCommInitRank"))
        return init(byref(self.comm), ranks, unique, rank)

    def array(self, values, dtype=np.int32):
        """Device memory that holds the values, seen without a call."""
        values = np.asarray(values, dtype)
        memory = (ctypes.c_char * values.nbytes).from_address(self.sim.make("alloc", values.nbytes))
        view = np.frombuffer(memory, dtype)
        view[:] = values
        return view

    def query(self):
        return status_of(self.sim.call, "stream_query", self.stream)

    def error(self):
        code = c_int()
        assert self.call("ncclCommGetAsyncError", self.comm, byref(code)) == 0
        return code.value


@pytest.fixture
def start(tmp_path):
    made = []

    def start(hosts="aaa", api="cuda", gpus=None, expected=0, words="", **settings):
        environment = {"HVA_SIM_COLLECTIVE": words, "NCCL_DEBUG": "INFO", **settings}
        ranks = [
            Rank(api, gpu, host, {**environment, "NCCL_DEBUG_FILE": f"{tmp_path}/%h.{gpu}"})
            for host, gpu in zip(hosts, gpus or range(len(hosts)), strict=True)
        ]
        made.extend(ranks)
        unique = UniqueId()
        ranks[0].call("ncclGetUniqueId", byref(unique))
        with ThreadPoolExecutor(len(ranks)) as pool:
            assert set(pool.map(lambda rank: rank.join(len(ranks), unique, ranks.index(rank)), ranks)) == {expected}
        return ranks

    yield start
    for rank in made:
        rank.call("ncclCommAbort", rank.comm)


def begin(ranks):
    for rank in ranks * 2:
        rank.query()


def finish(ranks):
    begin(ranks)
    for rank in ranks:
        rank.sim.call("stream_wait", rank.stream)


def sums(ranks, inputs, datatype=INT32, dtype=np.int32):
    arrays = [rank.array(values, dtype) for rank, values in zip(ranks, inputs, strict=True)]
    for rank, array in zip(ranks, arrays, strict=True):
        assert rank.queue("ncclAllReduce", array, array, len(array), datatype, 0) == 0
    finish(ranks)
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize("count", [1, 7, 300_001])
def test_all_reduce_sums_every_element(start, count):
    base = np.arange(count)
    assert sums(start(), [base, 2 * base, base + 5], FLOAT32, np.float32) == [(4 * base + 5).tolist()] * 3


def test_bfloat16_is_rounded_at_each_step(start):
    # Each rank's share starts from the next rank. 256 + 1 rounds back to 256, and 1 + 1 + 256 is exact.
    one, big, big_and_two = 0x3F80, 0x4380, 0x4381
    seen = sums(start(), [[big] * 3, [one] * 3, [one] * 3], BFLOAT16, np.uint16)
    assert seen == [[big_and_two, big, big]] * 3


@pytest.mark.parametrize(
    ("api", "symbol", "arguments", "expected"),
    [
        ("cuda", "ncclAllGather", (1, INT32), [[1, 10], [1, 10]]),
        ("cuda", "ncclReduceScatter", (1, INT32, 0), [[11, -1], [22, -1]]),
        ("cuda", "ncclBroadcast", (8, BYTE, 1), [[10, 20], [10, 20]]),
        ("cuda", "ncclAlltoAll", (1, INT32), [[1, 10], [2, 20]]),
        ("hip", "ncclAllToAll", (1, INT32), [[1, 10], [2, 20]]),
    ],
)
def test_each_collective_puts_its_blocks_in_place(start, api, symbol, arguments, expected):
    ranks = start("aa", api)
    targets = [rank.array([-1, -1]) for rank in ranks]
    for rank, values, target in zip(ranks, ([1, 2], [10, 20]), targets, strict=True):
        assert rank.queue(symbol, rank.array(values), target, *arguments) == 0
    finish(ranks)
    assert [target.tolist() for target in targets] == expected


def test_a_group_sends_and_receives_side_by_side(start):
    ranks, count = start(), 1 << 19
    targets = [rank.array(np.zeros(count)) for rank in ranks]
    for index, rank in enumerate(ranks):
        rank.call("ncclGroupStart")
        rank.queue("ncclSend", rank.array(np.full(count, index + 1)), count, INT32, (index + 1) % 3)
        rank.queue("ncclRecv", targets[index], count, INT32, (index - 1) % 3)
        assert rank.call("ncclGroupEnd") == 0
    finish(ranks)
    assert [(target.min(), target.max()) for target in targets] == [(3, 3), (1, 1), (2, 2)]


def test_a_captured_collective_runs_at_each_launch(start):
    ranks = start("aa")
    arrays = [rank.array([1]) for rank in ranks]
    for rank, array in zip(ranks, arrays, strict=True):
        graph, executable = c_void_p(), c_void_p()
        rank.sim.by_symbol("cuStreamBeginCapture_v2", rank.stream, 0)
        rank.queue("ncclAllReduce", array, array, 1, INT32, 0)
        rank.sim.by_symbol("cuStreamEndCapture", rank.stream, byref(graph))
        rank.sim.by_symbol("cuGraphInstantiateWithFlags", byref(executable), graph, 0)
        assert [rank.sim.by_symbol("cuGraphLaunch", executable, rank.stream) for _ in range(3)] == [0] * 3
    finish(ranks)
    assert [array[0] for array in arrays] == [8, 8]


def test_an_abort_ends_the_wait_for_a_rank_that_never_came(start):
    rank, _ = start("aa")
    array = rank.array([1])
    rank.queue("ncclAllReduce", array, array, 1, INT32, 0)
    assert [rank.query() for _ in range(3)] == [Status.NOT_READY] * 3
    assert rank.call("ncclCommAbort", rank.comm) == 0
    finish([rank])
    assert rank.query() == Status.SUCCESS


@pytest.mark.parametrize(("peer_leaves", "code"), [(True, Code.REMOTE_ERROR), (False, Code.INVALID_USAGE)])
def test_a_lost_peer_or_another_call_is_an_asynchronous_error(start, peer_leaves, code):
    rank, peer = start("aa")
    rank.queue("ncclBroadcast", array := rank.array([1, 2]), array, 2, INT32, 0)
    if peer_leaves:
        peer.call("ncclCommAbort", peer.comm)
    else:
        peer.queue("ncclBroadcast", array := peer.array([1, 2]), array, 1, INT32, 0)
    while not rank.error():
        begin([rank, peer])
    assert (rank.error(), rank.query()) == (code, Status.NOT_READY)


def test_bad_ranges_and_a_shared_gpu_are_refused(start):
    [rank] = start("a")
    array = rank.array([0] * 4)
    for source, target, count in ((array, array, 5), (array, array[1:], 2), (np.zeros(4, np.int32), array, 4)):
        assert rank.queue("ncclAllReduce", source, target, count, INT32, 0) == Code.INVALID_ARGUMENT
    start("aa", gpus=[1, 1], expected=Code.INVALID_USAGE)
    start("ab", gpus=[1, 1])


@pytest.mark.parametrize(
    ("hosts", "words", "cure", "before", "after"),
    [
        ("aa", "spoil=p2p", {"NCCL_P2P_DISABLE": "1"}, "0[0] -> 1[1] via P2P/CUMEM", "via SHM/direct"),
        ("aa", "spoil=shm,no-p2p", {"NCCL_SHM_DISABLE": "1"}, "via SHM/direct", "[send] via NET/Socket/0"),
        ("aa", "spoil=nvls", {"NCCL_NVLS_ENABLE": "0"}, "NVLS comm", " 0 nvls channels"),
        ("ab", "spoil=gdr", {"NCCL_NET_GDR_LEVEL": "LOC"}, "[send] via NET/IB/0/GDRDMA", "[send] via NET/IB/0\n"),
        ("ab", "spoil=gdr", {"NCCL_IB_DISABLE": "1"}, "NET/IB : Using [0]mlx5_0:1/IB", "Using network Socket"),
        ("ab", "spoil=plugin", {"NCCL_NET_PLUGIN": "none"}, "Using network IBext", "Using network IB\n"),
        ("ab", "spoil=plugin", {"NCCL_NET": "IB"}, "Using network IBext", "Using network IB\n"),
    ],
)
def test_a_layer_spoils_data_only_while_it_is_used(start, tmp_path, hosts, words, cure, before, after):
    assert [3, 3] not in sums(start(hosts, words=words), [[1, 1], [2, 2]])
    assert before in (tmp_path / "a.0").read_text()
    assert sums(start(hosts, words=words, **cure), [[1, 1], [2, 2]]) == [[3, 3]] * 2
    assert after in (tmp_path / "a.0").read_text()


def test_a_host_spoils_only_the_communicators_that_it_is_in(start):
    assert sums(start("ab", words="spoil-host=c"), [[1, 1], [2, 2]]) == [[3, 3]] * 2
    assert [3, 3] not in sums(start("ac", words="spoil-host=c"), [[1, 1], [2, 2]])


def test_an_old_version_lacks_all_to_all():
    rank, version = Rank("cuda", 0, "a", {"HVA_SIM_COLLECTIVE": "version=2.8.4"}), c_int()
    rank.call("ncclGetVersion", byref(version))
    assert (version.value, rank.double.address_of("ncclAlltoAll")) == (2804, None)


@pytest.mark.parametrize("word", ["spoil=pcie", "crash=ncclNothing", "hang-host=", "version=2"])
def test_a_bad_word_is_named(word):
    with pytest.raises(LibraryError, match=f"HVA_SIM_COLLECTIVE has '{word}'; it takes ib, "):
        Rank("cuda", 0, "a", {"HVA_SIM_COLLECTIVE": f"ib,{word}"})
