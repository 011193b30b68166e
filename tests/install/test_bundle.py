"""The bundle as a cluster gets it: unpacked, moved, and run with no environment by someone who may not write there."""

import json
import os
import runpy
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from hva.version import VERSION, banner
from support.cli import PATIENCE_S, ROOT, Hva
from support.hosts import stand_in_program
from support.toolchain import fetched, program

ELF = runpy.run_path(str(ROOT / "scripts/bundle/elf.py"))
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
MAIN_JOB = "--backend", "sim-cuda", "--max-bytes", "64KiB"
# It leaves the names of the files that its worker has loaded, and how it was started.
SITE_CHECK = """
    import json, pathlib, ssl, subprocess, sys, zlib
    from hva import check

    @check(category="site/bundle")
    def looks_around():
        "It tells the test what a worker has."
        import numpy
        child = subprocess.check_output([sys.executable, "-c", "import json, numpy; print(numpy.__file__)"], text=True)
        lines = pathlib.Path("/proc/self/maps").read_text().splitlines()
        seen = {"files": [line.split(maxsplit=5)[-1] for line in lines], "child": child, "path": sys.path}
        pathlib.Path("seen.json").write_text(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(["make", "bundle", f"ARGS=--folder {folder}"], cwd=ROOT, timeout=PATIENCE_S, check=True)
    [archive] = folder.iterdir()
    return archive


@pytest.fixture(scope="module")
def bundle(archive):
    with tempfile.TemporaryDirectory(prefix="hva-bundle-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "first").mkdir()
        subprocess.run(["tar", "--touch", "-xzf", archive, "-C", folder / "first"], check=True)
        subprocess.run([folder / "first/bin/hva", "--version"], check=True)
        yield (folder / "first").rename(folder / "it's moved")


@pytest.fixture
def hva(bundle):
    """Runs the bundle under `env -i`, through two links, in a folder that any user may write."""
    folder = Path(tempfile.mkdtemp(dir=bundle.parent))
    folder.chmod(0o777)
    (folder / "relative").symlink_to(f"../{bundle.name}/bin/hva")
    (folder / "hva").symlink_to(folder / "relative")
    return Hva(folder, ("env", "-i", str(folder / "hva")))


def with_variables(hva, **variables):
    return Hva(hva.folder, ("env", "-i", *(f"{name}={value}" for name, value in variables.items()), hva.command[-1]))


def seen_by(hva, *args, **variables):
    run = with_variables(hva, HVA_LOCK_DIR=hva.folder, **variables).site(SITE_CHECK, *args)
    assert run.code == 0, run
    return json.loads((hva.folder / "seen.json").read_text())


def assert_it_passed(run):
    assert run.code == 0, run
    assert (run.report["verdict"], run.report["summary"]["passed"] > 70) == ("PASS", True)
    assert run.report["harness"]["git_sha"] in banner()


def test_a_standard_run_passes_with_no_environment(hva):
    assert_it_passed(hva(*MAIN_JOB, **NOBODY))
    assert hva("--version").stdout.strip() == banner()


def test_a_standard_run_passes_on_a_read_only_mount_of_a_system_that_has_only_glibc_2_28_and_a_shell(hva, bundle):
    [sysroot] = fetched("old-glibc").glob("*/sysroot")
    script = """
        cd "$1"; mkdir -p root/bin root/bundle root/dev root/lib root/lib64 root/proc root/sys root/tmp root/work
        cp "$4" root/bin/sh
        for each in dev proc sys; do mount --rbind "/$each" "root/$each"; done
        for each in lib lib64; do mount --bind "$2/lib64" "root/$each"; done
        mount --bind -o ro "$3" root/bundle; mount --bind . root/work
        shift 4; exec env -i "$(command -v unshare)" --root=root --wd=/work "$@"
    """
    arguments = map(str, (hva.folder, sysroot, bundle, program("busybox")))
    old = Hva(hva.folder, ("unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", *arguments))
    code = "import numpy, os; print(os.confstr('CS_GNU_LIBC_VERSION'), open('/proc/self/maps').read())"
    run = old("/bundle/runtime/bin/isolated-python", "-c", code)
    assert (run.stdout.startswith("glibc 2.28 "), "/spare/libstdc++.so.6" in run.stdout) == (True, True), run
    assert_it_passed(old("/bundle/bin/hva", *MAIN_JOB))


def test_the_archive_is_small_and_names_nothing_of_the_machine_that_built_it(archive, bundle):
    assert (archive.name, archive.stat().st_size <= 120e6) == (f"hva-bundle-{VERSION}-{os.uname()[4]}.tar.gz", True)
    with tarfile.open(archive) as tar:
        assert {name.partition("/")[0] for name in tar.getnames()} == {"bin", "runtime", "share"}
    traces = ROOT / "src/hva", fetched("packer").resolve().parent, f"{tempfile.gettempdir()}/hva-bundle-"
    search = ["grep", "-rlF", *(f"--regexp={trace}" for trace in traces), bundle]
    assert subprocess.run(search, capture_output=True, text=True, check=False).stdout == ""


def test_every_module_loads_and_none_is_compiled(bundle):
    code = """if True:
        import importlib, importlib.machinery, pkgutil, hva
        importlib.machinery.SourceFileLoader.source_to_code = None
        for module in pkgutil.walk_packages(hva.__path__, "hva."):
            if module.name not in ("hva.__main__", "hva.drivers.libhva"):
                importlib.import_module(module.name)
    """
    subprocess.run([bundle / "runtime/bin/isolated-python", "-c", code], env={}, check=True)


def test_a_worker_takes_no_library_from_the_bundle_that_a_driver_might_ask_the_machine_for(hva, bundle):
    names = {Path(file).name: file.startswith(str(bundle)) for file in seen_by(hva)["files"] if "/" in file}
    ours = [name for name, bundled in names.items() if bundled and name.startswith("lib") and "libhva" not in name]
    assert "libcrypto-hva.so.3" in ours
    assert [name for name in ours if not ELF["PRIVATE_NAME"].search(name)] == []
    assert [bundled for name, bundled in names.items() if name.startswith("libstdc++")] == [False]


def test_the_users_python_settings_break_neither_a_remote_worker_nor_its_children(hva, bundle):
    for folder in "path", ".local/lib/python3.12/site-packages", ".":
        (hva.folder / folder).mkdir(parents=True, exist_ok=True)
        for name in "json", "numpy", "msgspec", "hva", "sitecustomize", "usercustomize":
            hva.write(f"{folder}/{name}.py", "raise SystemExit('the wrong module')")
    ssh = stand_in_program(hva.folder, "ssh", 'for last do :; done; echo "$last" >asked; exec sh -c "$last"')
    settings = {"PYTHONPATH": hva.folder / "path", "PYTHONHOME": "/nowhere", "PYTHONOPTIMIZE": 2, "HOME": hva.folder}
    seen = seen_by(hva, "-hosts", "far", **settings, **ssh)
    assert (seen["child"].startswith(str(bundle)), seen["path"][-1]) == (True, str(hva.folder / "path"))
    assert "s moved/bin/hva" in (hva.folder / "asked").read_text()


def test_the_policies_beside_the_command_are_the_ones_in_use(hva, bundle):
    folder = bundle / "bin/policy"
    assert sorted(os.listdir(folder)) == sorted(os.listdir(ROOT / "policy"))  # noqa: PTH208
    shutil.copy(folder / "mi300.csv", folder / "ours.csv")
    synthetic = (folder / "synthetic.csv").read_text()
    try:
        assert hva("--lint", "--vendor", "ours").code == 0
        (folder / "synthetic.csv").write_text(f"{synthetic}a mistake\n")
        run = hva("--filter", "syn_pass")
        assert (run.code, f"{folder}/synthetic.csv" in run.stderr) == (2, True), run
    finally:
        (folder / "ours.csv").unlink()
        (folder / "synthetic.csv").write_text(synthetic)


def test_a_copy_of_the_command_alone_says_what_is_missing(bundle, tmp_path):
    run = Hva(tmp_path, (shutil.copy(bundle / "bin/hva", tmp_path),))("--version")
    assert (run.code, "unpack the whole bundle" in run.stderr) == (4, True)


@pytest.mark.parametrize(
    ("body", "flags", "problem"),
    [
        ("return 0;", [], None),
        ("return gettid();", [], "needs GLIBC_2.30, which glibc 2.28 lacks"),
        ("return 0;", ["-lgcc_s"], "needs libgcc_s.so.1, which the bundle lacks"),
        ("return 0;", ["-Wl,-rpath,/build"], "looks for libraries in /build, outside the bundle"),
        (
            "return 0;",
            ["-L.", "-lz", "-Wl,-rpath,$ORIGIN"],
            "loads the bundle's libz.so, which would hide the machine's",
        ),
    ],
)
def test_the_build_finds_a_library_that_would_not_do_on_every_machine(tmp_path, body, flags, problem):
    (tmp_path / "a.c").write_text(f"int gettid(void); int f(void) {{ {body} }}")
    for name, source in ("libz.so", ["-xc", os.devnull]), ("a.so", ["a.c", "-Wl,--no-as-needed", *flags]):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", name, *source], cwd=tmp_path, check=True)
    assert ELF["problems"](tmp_path) == ([f"a.so {problem}"] if problem else [])


def test_the_containerfiles_steps_give_a_command_that_runs(archive, tmp_path):
    """No engine runs here, so the steps run in this machine's shell, with their folders moved."""
    text = (ROOT / "Containerfile").read_text().replace("\\\n", "")
    for folder in "/tmp/dist", "/opt/hva", "/usr/local/bin":
        text = text.replace(folder, f"{tmp_path}{folder}")
    steps = [line.removeprefix("RUN ") for line in text.splitlines() if line.startswith("RUN ")]
    stand_in_program(tmp_path, "ldconfig", "echo libibverbs.so.1")
    path = {"PATH": f"{tmp_path}/usr/local/bin:{tmp_path}/bin:{os.defpath}"}
    shell = Hva(tmp_path, ("sh", "-c"))
    assert "dist/ must hold one bundle" in shell(steps[0], env=path).stderr
    shutil.copytree(archive.parent, tmp_path / "tmp/dist")
    runs = [shell(step, env=path) for step in steps]
    assert ([run.code for run in runs], runs[-1].stdout.strip()) == ([0, 0, 0], banner())
