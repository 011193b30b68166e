from hva.agent.catalogue import load_builtin
from hva.diagnose.table import causes_by_code
from hva.kit.check import REGISTRY
from hva.views.explanation import explain_cause, explain_check


def test_a_check_is_explained_by_its_purpose_needs_and_faults(hva):
    run = hva("explain", "vat_rdma_write")
    assert run.code == 0, run
    for words in ("is an RDMA write", "on two ranks", "a usable RDMA port", "flip_bit(post_send), by a comparison"):
        assert words in run.stdout


def test_a_cause_is_explained_by_its_symptoms_remedy_and_what_finds_it(hva):
    run = hva("explain", "memlock-low")
    assert run.code == 0, run
    for words in ("perftest's small buffers", "ulimit memlock=-1", "memory_can_be_locked", "ENOMEM or EPERM"):
        assert words in " ".join(run.stdout.split())


def test_a_misspelt_name_is_bad_input_with_a_suggestion(hva):
    run = hva("explain", "path-mut")
    assert (run.code, run.stdout) == (2, "")
    assert "did you mean path-mtu" in run.stderr


def test_every_check_and_cause_has_an_explanation_and_a_name_of_its_own():
    load_builtin()
    specs = [check.spec for check in REGISTRY.values()]
    assert not REGISTRY.keys() & causes_by_code().keys()
    assert all(len(explain_check(spec)) >= 5 for spec in specs)
    assert all(len(explain_cause(cause, specs)) >= 3 for cause in causes_by_code().values())
