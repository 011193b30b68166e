"""irdma keeps a queue pair in its error state once it was reset, and then refuses INIT."""

import errno
from types import SimpleNamespace

import pytest

from hva.checks.verbs.refusals import error_state_flushes_what_is_pending
from hva.drivers.verbs.tables import VERBS
from hva.kit.check import REGISTRY
from hva.kit.needs import NEEDS
from hva.kit.verbs import QpState, Status
from support.stand_in import stand_in

IRDMA, MLX5 = 0x8086, 0x02C9


def unmet(scripted, names):
    """The reasons of those of the needs that are about reuse."""
    found = []
    scripted.run(lambda nic: found.extend(NEEDS[name].judge(nic.trial) for name in names if "reset" in name))
    return [each.reason for each in found if each]


@pytest.mark.parametrize("name", ["vat_rc_qp_reset_recovery", "vat_rc_qp_reset_recovery_loopback"])
def test_reconnecting_is_not_covered_on_irdma_alone(scripted, name):
    scripted.limits.vendor_id = IRDMA
    assert unmet(scripted, REGISTRY[name].spec.needs) == ["ib0:2 has no way to reuse a queue pair after a reset"]
    scripted.limits.vendor_id = MLX5
    assert unmet(scripted, REGISTRY[name].spec.needs) == []


@pytest.mark.parametrize(("vendor", "outcome"), [(IRDMA, "pass"), (MLX5, "fail")])
def test_the_flush_is_still_checked_and_only_irdma_is_spared_the_reset(scripted, monkeypatch, vendor, outcome):
    def modify(qp, attributes, mask):
        state = attributes[0].qp_state
        if state == QpState.INIT and scripted.held:
            return errno.EINVAL
        if state in (QpState.ERR, QpState.RESET):
            scripted.held = {"qp_state": state}
        if state == QpState.ERR:
            for position in range(len(scripted.posted)):
                scripted.complete(position, status=Status.WR_FLUSH_ERR)
        return 0

    stand_in(VERBS, {"modify_qp.init": modify}, monkeypatch.setattr)
    scripted.limits.vendor_id = vendor
    peer = SimpleNamespace(exchange=lambda value: value, barrier=lambda: None)
    result = scripted.run(lambda nic: error_state_flushes_what_is_pending(nic, peer))
    assert (result.outcome, len(scripted.posted), scripted.completions) == (outcome, 4, []), result
    assert ("not reset" if vendor == IRDMA else "EINVAL") in result.reason
