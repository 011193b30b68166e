"""The Kubernetes examples: a real API server validates them, and their commands run as a kubelet would start them."""

import json
import shlex
import sys

import pytest
import yaml

from support.cli import COMMAND, ROOT, Hva
from support.hosts import secret_file, stand_in_program
from support.toolchain import fetched

EXAMPLES = ROOT / "examples/kubernetes"
FLEET = sys.executable, ROOT / "scripts/netns_fleet.py"


def objects_in(name):
    return list(yaml.safe_load_all((EXAMPLES / name).read_text()))


def variables_of(container, fields):
    return {
        each["name"]: each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in container["env"]
    }


@pytest.fixture
def path(tmp_path):
    return stand_in_program(tmp_path, "hva", f'exec {shlex.join(COMMAND)} "$@"')


def test_the_api_server_takes_each_example_and_refuses_a_misspelt_field(tmp_path):
    objects = [each for file in sorted(EXAMPLES.iterdir()) for each in objects_in(file.name)]
    misspelt = json.loads(json.dumps(objects[-1]).replace("initContainers", "initContainer"))
    (tmp_path / "objects.json").write_text(json.dumps([*objects, misspelt]))
    rig = sys.executable, ROOT / "tests/support/kube_apiserver.py", fetched("kubernetes", "bin"), "objects.json"
    run = Hva(tmp_path, ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"))(*rig)
    assert run.code == 0, run
    *taken, (status, refusal, _) = json.loads(run.stdout)
    assert taken == [[201, None, None]] * 3
    assert (status, 'unknown field "spec.template.spec.initContainer"' in refusal) == (400, True)


def run_the_pods(folder, path, *faults):
    """Runs the fleet example on hosts that are network namespaces, and returns pod 0's run and each pod's exit code."""
    _, job = objects_in("indexed-job.yaml")
    [container] = job["spec"]["template"]["spec"]["containers"]
    nodes = container["args"]
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == len(nodes)
    # Pod 0 may get any node.
    pods = dict(enumerate(reversed(nodes)))
    lines = []
    for index, node in pods.items():
        variables = variables_of(container, {"spec.nodeName": node, "status.podIP": f"10.0.0.{int(node[4:]) + 1}"})
        variables |= {"JOB_COMPLETION_INDEX": index, "LAUNCHER": pods[0], "SECRET_FILE": secret_file(folder), **path}
        variables |= {
            "FLAGS": f"--filter ofi_pair_* --seed 1 --set completion_timeout_s=4 --report {folder}/report.json"
        }
        pod = ["env", *(f"{name}={value}" for name, value in variables.items()), *container["command"], *nodes]
        inherited = '$(env | grep -E "^(FI_|HVA_LOCK_DIR)" | xargs)'
        lines.append(f"{{ ssh {node} env {inherited} {shlex.quote(shlex.join(pod))}; echo $? >{index}.code; }} &")
    run = Hva(folder, FLEET)(f"--hosts={len(nodes)}", *faults, "sh", "-c", "\n".join([*lines, "wait"]))
    return run, [int((folder / f"{index}.code").read_text()) for index in pods]


def test_the_fleet_example_moves_data_between_its_nodes(tmp_path, path):
    run, codes = run_the_pods(tmp_path, path)
    assert (codes, run.report["verdict"], run.report["fleet"]["bad_parts"]) == ([0, 0, 0, 0], "PASS", []), run
    assert any(name.startswith("ofi_pair") for name in run.with_status("pass")), run


def test_the_fleet_example_fails_and_names_the_node_that_drops_large_packets(tmp_path, path):
    run, codes = run_the_pods(tmp_path, path, "--drops-large-packets=node2")
    assert (codes, run.report["fleet"]["exclude"]) == ([1, 0, 0, 0], "node2"), run


@pytest.mark.parametrize(("gpus", "code"), [(8, 0), (7, 1)])
def test_the_init_container_lets_the_job_start_only_with_all_its_gpus(tmp_path, path, gpus, code):
    [job] = objects_in("init-container.yaml")
    [container] = job["spec"]["template"]["spec"]["initContainers"]
    variables = path | variables_of(container, {}) | {"HVA_SIM_MACHINE": f"gpus={gpus}"}
    run = Hva(tmp_path, container["command"])("--backend", "sim-cuda", env=variables)
    assert run.code == code, run
