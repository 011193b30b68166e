from hva.drivers.call_hooks import CALL_HOOKS
from hva.drivers.collective.find import library_for
from hva.kit.collective.library import library_settings, read_log
from hva.kit.trial import Trial
from hva.model.facts import RankSlot
from hva.model.settings import Settings
from hva.placement.ranks import place
from support.sysfs import node


def settings_of(tree, rank=0, *, own_node=False, **flags):
    facts, settings = tree.facts(), Settings(**flags)
    slot = RankSlot(rank=rank, host=facts.name, worker_index=rank, placement=place(facts, settings, rank))
    return library_settings(Trial("check", settings, facts, slot), own_node=own_node)


def test_the_ranks_of_a_host_get_the_same_nics_unless_each_is_a_host_to_the_library():
    tree, hcas = node(2), ("mlx5_0", "mlx5_1:1")
    assert {settings_of(tree, rank, hcas=hcas)["NCCL_IB_HCA"] for rank in (0, 1)} == {"=mlx5_0,mlx5_1:1"}
    assert settings_of(tree, 1, own_node=True, hcas=hcas)["NCCL_IB_HCA"] == "=mlx5_1:1"
    assert "NCCL_IB_HCA" not in settings_of(tree)


def test_through_the_nics_a_rank_keeps_to_the_port_that_was_shown_to_reach_the_others():
    assert [settings_of(node(2), rank, own_node=True).get("NCCL_IB_HCA") for rank in (0, 1)] == [
        "=mlx5_0:1",
        "=mlx5_1:1",
    ]


def test_a_graph_of_the_whole_host_is_not_given_to_a_host_of_one_gpu():
    tree = node(2, "nvidia")
    assert "NCCL_GRAPH_FILE" not in settings_of(tree, own_node=True)
    tree.files["/etc/nccl.conf"] = "NCCL_GRAPH_FILE=/opt/graph.xml\n"
    assert settings_of(tree, own_node=True)["NCCL_GRAPH_FILE"] == "/dev/null"
    assert "NCCL_GRAPH_FILE" not in settings_of(tree)


def test_condas_own_package_is_looked_for(monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", "/envs/job")
    assert "/envs/job/lib/libnccl.so.2" in library_for("cuda").names


def test_rccl_logs_nothing_for_each_timed_call():
    assert settings_of(node(2, "amd"), kind="perf")["NCCL_DEBUG_SUBSYS"] == "INIT"
    assert settings_of(node(2, "amd"))["NCCL_DEBUG_SUBSYS"] == "INIT,NET"
    assert settings_of(node(2, "nvidia"), kind="perf")["NCCL_DEBUG_SUBSYS"] == "INIT,NET"


def test_a_long_log_is_read_at_both_ends_in_whole_lines(monkeypatch, tmp_path):
    monkeypatch.setattr("hva.kit.collective.library._LOG_END", 20)
    with (tmp_path / "log").open("w+", buffering=1) as log:
        monkeypatch.setattr(CALL_HOOKS, "library_log", log.fileno())
        log.write("the devices\nin the middle\n")
        assert read_log() == "the devices\nin the middle\n"
        log.write("in the middle\nthe warning\n")
        assert read_log() == "the devices\nthe warning\n"
