import pytest

from hva import Gpu, Nic, Peer, check
from hva.kit.check import REGISTRY
from hva.kit.faults import drop
from hva.kit.gpu.needs import a_peer
from hva.kit.verbs.nic import USABLE_NIC


def on_a_gpu(gpu: Gpu): ...


def on_a_path(nic: Nic, peer: Peer): ...


def uses(body, **options):
    check("declared", category="site/a", **options)(body)
    return set(REGISTRY.pop("declared").spec.uses)


def test_fixtures_and_needs_say_what_a_check_uses():
    assert uses(on_a_gpu, needs=[a_peer]) == {"gpu", "peers"}
    assert uses(on_a_path) == {"nic", "path", "traffic"}
    assert uses(on_a_path, sends=False) == {"nic", "path"}


def test_the_faults_that_it_catches_do_not():
    assert uses(on_a_gpu, catches=[drop("post_send").where(USABLE_NIC, a_peer)]) == {"gpu"}


def test_it_may_declare_more_but_nothing_unknown():
    assert uses(on_a_gpu, uses=["optional nic"]) == {"gpu", "optional nic"}
    with pytest.raises(ValueError, match="'nics' is not"):
        uses(on_a_gpu, uses=["nics"])
