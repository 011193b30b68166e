import subprocess
from importlib import import_module

import pytest

from hva.cli import COMMANDS
from hva.cli.parser import SCREEN_COLUMNS, SCREEN_LINES, HelpWanted


def help_of(command, flag="--help"):
    with pytest.raises(HelpWanted) as wanted:
        import_module(f"hva.cli.{command}").main([flag])
    return wanted.value


@pytest.mark.parametrize("command", ["run", "worker", *COMMANDS])
def test_help_fits_a_screen_starts_with_examples_and_names_every_flag(command):
    wanted = help_of(command)
    lines = str(wanted).splitlines()
    assert len(lines) <= SCREEN_LINES
    assert max(map(len, lines)) <= SCREEN_COLUMNS
    assert any(line.startswith("  ") and "hva" in line for line in lines[1:9])
    flags = [action.option_strings[-1] for action in wanted.parser._actions[1:] if action.option_strings]
    assert [flag for flag in flags if flag not in str(wanted)] == []


def test_help_all_explains_each_flag(hva):
    run = hva("--quiet", "--help-all")
    assert (run.code, "only the last two lines" in run.stdout) == (0, True)


@pytest.mark.parametrize(
    ("words", "offered"),
    [("hva --allow-c", "--allow-cpu"), ("hva sel", "selftest"), ("hva prove --backend sim-h", "sim-hip")],
)
def test_bash_completes_flags_commands_and_values(hva, words, offered):
    script = hva("completion", "bash").stdout
    script += f'COMP_WORDS=({words}); COMP_CWORD={len(words.split()) - 1}; _shtab_hva; echo "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout.split() == [
        offered
    ]


def test_every_flag_that_takes_a_time_takes_the_same_spellings():
    parsers = [help_of(command).parser for command in ("run", "worker", "hook")]
    timed = [action for parser in parsers for action in parser._actions if action.metavar in ("TIME", "SECONDS")]
    assert len(timed) == 4
    assert {action.type(text) for action in timed for text in ("120", "120s", "2m")} == {120}
