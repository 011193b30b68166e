"""Which runs span an NVLink clique, and what they then demand."""

import textwrap

import pytest

# A `--checks` file must declare one.
A_CHECK = "from hva import check\n@check(category='site/unused')\ndef unused(): pass\n"

# Gives each host one GPU, in the clique that HVA_TEST_CLIQUES names at its position. None has an IMEX channel.
RACKS = """
    import os
    from hva.drivers.nvml import Nvml, NvmlGpu
    from hva.kit.host import questions
    from hva.model.facts import GpuRuntime, HostFacts, RuntimeGpu
    from hva.model.messages import DetectGpus, ReadMachine
    from hva.agent import worker

    GPU, real_answer, host = "0008:01:00.0", worker._answer, []

    def answer(task, trial):
        host[:] = [trial.facts.name]
        if isinstance(task, ReadMachine):
            return HostFacts(name=host[0])
        if isinstance(task, DetectGpus):
            return GpuRuntime(backend="cuda", devices=(RuntimeGpu(name="NVIDIA GB200", bdf=GPU),))
        return real_answer(task, trial)

    worker._answer = answer
    cliques = os.environ["HVA_TEST_CLIQUES"].split(",")
    questions.read_nvml = lambda _: Nvml(gpus={GPU: NvmlGpu(fabric_clique=cliques[int(host[0][-1]) - 1])})
"""


@pytest.mark.parametrize(
    ("cliques", "code", "severities"),
    [
        (["a.1"], 0, ["warning"]),
        (["a.1", "a.2"], 0, ["warning", "warning"]),
        (["", ""], 0, []),
        (["a.1", "b.1", "a.1"], 1, ["error", "warning", "error"]),
    ],
)
def test_only_hosts_that_share_a_clique_must_have_imex(hva, cliques, code, severities):
    flags = ("-n", len(cliques), "-hosts", f"127.0.0.[1-{len(cliques)}]", "--filter", "nvlink_clique_*")
    run = hva(
        "--checks",
        hva.write("racks.py", A_CHECK + textwrap.dedent(RACKS)),
        *flags,
        env={"HVA_TEST_CLIQUES": ",".join(cliques)},
    )
    assert run.code == code, run
    missing = [each for each in run.report.get("findings", []) if each["cause"] == "imex-channel-missing"]
    assert [each["severity"] for each in sorted(missing, key=lambda each: each["part"])] == severities


@pytest.mark.parametrize(("environ", "code", "outcome"), [({}, 1, "fail"), ({"NCCL_MNNVL_ENABLE": "0"}, 0, "na")])
def test_refused_fabric_handles_fail_in_a_run_that_spans_a_clique(hva, environ, code, outcome):
    source = """
        from hva.agent import worker
        from hva.model.messages import DetectGpus
        from msgspec.structs import replace

        real_answer = worker._answer

        def answer(task, trial):
            found = real_answer(task, trial)
            return replace(found, clique_peers=1) if isinstance(task, DetectGpus) else found

        worker._answer = answer
    """
    flags = ("--backend", "sim-cuda", "--filter", "Vmm_*_Export_Import")
    run = hva(
        "--checks",
        hva.write("rack.py", A_CHECK + textwrap.dedent(source)),
        *flags,
        env=environ | {"HVA_SIM_MACHINE": "fabric-unserved"},
    )
    assert (run.code, run.checks["Vmm_Fabric_Export_Import"]["status"]) == (code, outcome), run
