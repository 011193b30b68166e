import ctypes
import socket
from types import SimpleNamespace

import pytest

from hva.drivers.verbs.constants import Status, WcFlag, WcOpcode
from hva.kit.outcomes import PartnerLost
from hva.kit.verbs import Remote, read, write

ANYWHERE = Remote(0x1000, 1)
GOOD_RECEIVE = {"opcode": WcOpcode.RECV, "byte_len": 64, "wc_flags": WcFlag.WITH_IMM, "imm_data": socket.htonl(7)}


def receive(scripted, **changes):
    def body(nic):
        posted = nic.qp().receive(nic.region(64), immediate=7)
        scripted.complete(0, **GOOD_RECEIVE | changes)
        posted.wait()

    return scripted.run(body)


def post(scripted, works, completions, **settings):
    """`works` makes the requests from a region; `completions` are the position and the fields of each."""

    def body(nic):
        posted = nic.qp().post(*works(nic.region(64)))
        for position, fields in completions:
            scripted.complete(position, **{"opcode": WcOpcode.RDMA_WRITE, **fields})
        posted.wait()

    return scripted.run(body, **settings)


def one_write(region):
    return [write(region, ANYWHERE)]


def test_a_completion_that_is_as_promised_passes(scripted):
    assert receive(scripted).outcome == "pass"


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"status": Status.LOC_LEN_ERR}, "LOC_LEN_ERR"),
        ({"status": 99}, "99"),
        ({"opcode": WcOpcode.RECV_RDMA_WITH_IMM}, "WRONG_OPCODE"),
        ({"wr_id": 1}, "WRONG_ID"),
        ({"qp_num": 1}, "WRONG_QUEUE_PAIR"),
        ({"byte_len": 63}, "WRONG_LENGTH"),
        ({"imm_data": 7}, "WRONG_IMMEDIATE"),
        ({"wc_flags": 0}, "WRONG_IMMEDIATE"),
    ],
)
def test_any_wrong_field_fails_the_check(scripted, changes, error):
    result = receive(scripted, **changes)
    assert (result.outcome, result.failed_by, result.error) == ("fail", "comparison", error)


def test_an_error_names_the_request_that_had_it_even_if_that_was_unsignalled(scripted):
    failure = {"status": Status.RETRY_EXC_ERR, "vendor_err": 0x81}
    result = post(scripted, lambda r: [read(r, ANYWHERE).unsignalled(), write(r, ANYWHERE)], [(0, failure)])
    assert (result.call, result.error) == ("RDMA_READ", "RETRY_EXC_ERR")
    assert result.reason == "64 B read ended with RETRY_EXC_ERR (vendor error 0x81)"


@pytest.mark.parametrize(
    ("works", "completions", "error"),
    [
        (lambda r: one_write(r) * 2, [(1, {})], "OUT_OF_ORDER"),
        (one_write, [(0, {}), (0, {})], "WRONG_ID"),
        (lambda r: [write(r, ANYWHERE).unsignalled(), write(r, ANYWHERE)], [(0, {}), (1, {})], "UNSIGNALLED"),
        (lambda r: [write(r, ANYWHERE).refused(Status.REM_ACCESS_ERR)], [(0, {})], "SUCCESS"),
        (lambda r: [read(r, ANYWHERE)], [(0, {"opcode": WcOpcode.RDMA_READ, "byte_len": 8})], "WRONG_LENGTH"),
    ],
    ids=["overtaken", "twice", "unasked", "not refused", "short read"],
)
def test_a_completion_that_should_not_be_there_fails_the_check(scripted, works, completions, error):
    assert post(scripted, works, completions).error == error


def test_a_completion_that_never_comes_ends_at_the_deadline(scripted):
    result = post(scripted, one_write, [], completion_timeout_s=0.005, timeout_scale=2)
    assert (result.call, result.error) == ("RDMA_WRITE", "TIMEOUT")
    assert result.reason == "timed out after 0.01 s waiting for the 64 B write to complete"


def test_a_wait_ends_when_the_partner_fails(scripted):
    def poll():
        raise PartnerLost("rank 1 failed")

    assert post(scripted, one_write, [], link=SimpleNamespace(poll=poll)).failed_by == "partner"


@pytest.mark.parametrize(("offset", "where"), [(64, "past its end"), (-1, "before its start")])
def test_a_stray_byte_beside_a_region_fails_even_a_check_that_never_looks(scripted, offset, where):
    def body(nic):
        ctypes.memset(nic.region(64).pointer + offset, 0, 1)

    assert f"overrun, written up to 1 B {where}" in scripted.run(body).reason
