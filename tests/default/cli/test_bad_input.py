"""Bad input is exit 2 with one line that names the file, the line and the cause."""

import pytest

IMPORT = "from hva import check\n"


def assert_refused(run, *parts):
    assert (run.code, run.stdout, run.stderr.count("\n")) == (2, "", 1), run
    assert all(part in run.stderr for part in parts), run


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--polcy x", "did you mean --policy"),
        ("prov", "did you mean prove"),
        ("--isolate some", "--isolate"),
        ("--max-bytes lots", "not a size"),
        ("--max-bytes 0", "the minimum is 4KiB"),
        ("--seed -1", "--seed"),
        ("-n 0", "-n"),
        ("-n 4 -ppn 2", "no room"),
        ("-n 5 -hosts a,b,c,d", "leaves no rank for d; give -n 8"),
        ("fleet -n 4 -ppn 2 -hosts a,b,c", "leaves no rank for c"),
        ("--set floors.pinned.h2d=48", "floors.pinned.h2d needs measurements"),
        ("fleet --set ceilings.*=5", "ceilings.* needs measurements"),
        ("prove --set floors.x=1", "floors.x needs measurements"),
        ("compare report.json --fail-on-regression", "needs a --baseline"),
        ("-hosts 446[1-2462]", "-n 2462"),
        ("-n 2 --device 0,1,2", "--device has 3 values"),
        ("-n 2 --hca a,", "a name is empty"),
        ("--backend sim-hip --device 9", "9"),
        ("--filter syn_pas", "did you mean syn_pass"),
        ("--filter-category synthetik", "did you mean synthetic"),
        ("--filter syn_fail --filter syn_pass", "--filter: is given twice"),
        *(
            (f"{flag} a {flag} b --list", "is given twice")
            for flag in ("--hca", "--device", "--gid", "--nics", "--ignore-nics", "--hosts", "--config")
        ),
        ("--quiet fleet", "a command comes first: hva fleet"),
        ("--filter-category cuda/* --backend sim-hip", "another back end"),
        ("--vendor synthetik", "did you mean synthetic"),
        ("--policy absent.csv", "absent.csv: cannot read the policy"),
        ("--policy /dev/zero", "at most 8 MiB"),
        ("--policy x.csv --report ./x.csv", "would overwrite"),
        ("--set kill_grase_s=1", "did you mean kill_grace_s"),
        ("--set kill_grace_s=soon", "bad value for kill_grace_s"),
        ("--set timeouts.syn_hnag=1", "did you mean syn_hang"),
    ],
)
def test_a_bad_flag(hva, args, message):
    assert_refused(hva(*args.split()), message)


def test_a_bad_preset_names_its_variable(hva):
    assert_refused(hva(env={"ACCEPT_DEVICE": "first"}), "ACCEPT_DEVICE")


def test_a_bad_policy(hva):
    policy = hva.write("p.csv", "# ours\nsyn_pass,MUST_PASS\nsyn_fail,MUST_PAS\n")
    assert_refused(hva("--policy", policy), "p.csv:3: unknown class 'MUST_PAS'; did you mean MUST_PASS")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (IMPORT + "def broken(:\n", "site.py:2: SyntaxError"),
        (IMPORT + "\0", "null bytes"),
        (IMPORT + "import no_such_module\n", "site.py:2: ModuleNotFoundError"),
        (IMPORT + "raise SystemExit(0)\n", "site.py:2: SystemExit"),
        ("import os\nos._exit(0)\n", "site.py: ended the process"),
        (IMPORT, "site.py: declares no check"),
        (IMPORT + "@check\ndef f(): ...\n", "site.py:2: check(): it needs parentheses"),
        (IMPORT + "@check('syn_pass', category='site/x')\ndef f(): ...\n", "already is a check"),
        (IMPORT + "@check('a,b', category='site/x')\ndef f(): ...\n", "a check's id"),
        (IMPORT + "@check(category='site/x')\ndef f(gpu): ...\n", "parameter 'gpu'"),
        (IMPORT + "@check(category='site/x')\nasync def f(): ...\n", "would check nothing"),
        (IMPORT + "@check(category='site/x')\ndef f(): yield\n", "would check nothing"),
    ],
)
def test_a_bad_checks_file(hva, source, message):
    assert_refused(hva.site(source), "site.py", message)


def test_a_checks_file_that_never_finishes_loading(hva):
    assert_refused(hva.site("import signal\nsignal.pause()", "--set", "probe_timeout_s=0.3"), "did not finish")


def test_a_second_expect_adds_to_the_first(hva):
    run = hva("--backend=sim-hip", "--filter=syn_pass", "--expect=gpus=8", "--expect=nics=1")
    assert run.report["config"]["expect"] == {"gpus": 8, "nics": 1}


def test_a_checks_file_is_decoded_as_python_decodes_it(hva):
    source = f"# coding: koi8-r\n{IMPORT}check('word', category='site/x')(lambda: print(ascii('ош'), end=''))"
    (hva.folder / "site.py").write_bytes(source.encode("koi8-r"))
    assert hva("--checks", "site.py", "--filter", "word").checks["word"]["results"][0]["output"] == ascii("ош")


@pytest.mark.parametrize(
    ("data", "line"), [(IMPORT.encode("utf-16"), 1), (b"\n\n# Gr\xf6\xdfe\n", 3), (b"# coding: unheard-of\n", 1)]
)
def test_a_checks_file_that_python_cannot_decode(hva, data, line):
    (hva.folder / "site.py").write_bytes(data)
    assert_refused(hva("--checks", "site.py"), f"site.py:{line}: Python can't decode it", "UTF-8")
