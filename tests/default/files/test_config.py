import re

import msgspec
import pytest

from hva.files.config import load_config
from hva.model.errors import UsageError
from hva.model.settings import Config
from hva.model.units import format_size, parse_size
from support.cli import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments, encoding="utf-8"):
        (tmp_path / "c.toml").write_text(text, encoding=encoding)
        return load_config(str(tmp_path / "c.toml"), assignments)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_set_wins_over_the_file_and_adds_to_its_tables(load, encoding):
    text = "timeout_scale = 2\r\nkill_grace_s = 1\r\n[timeouts]\r\na = 5\r\n"
    config = load(text, "timeout_scale=3", "timeouts.b.c=0.5", "rerun_failed=false", "nics=x, y", encoding=encoding)
    assert config == Config(
        timeout_scale=3, kill_grace_s=1, timeouts={"a": 5, "b.c": 0.5}, rerun_failed=False, nics=("x", "y")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ntimout_scale = 2", "c.toml:2: unknown setting 'timout_scale'; did you mean timeout_scale"),
        ("\n\n[limits]\na = 1", "c.toml:3: unknown setting 'limits'"),
        ("# slow\nkill_grace_s = 'long'", "c.toml:2: bad value for kill_grace_s"),
        ("timeout_scale = 0", "c.toml:1: bad value"),
        ("timeout_scale = nan", "c.toml:1: bad value"),
        ("\n[timeouts]\na = -1", "c.toml:3: bad value for timeouts.a: Expected float > 0"),
        ("[expect]\ngpu = 8", "c.toml:2: unknown setting 'expect.gpu'; did you mean expect.gpus"),
        ("[floors]\na = 1\nlink_share = 0.9", "c.toml:3: link_share is a setting of its own; put it above [floors]"),
        ("timeout_scale = 1\nnonsense\n", "c.toml:2: not TOML"),
        ("a = " + "[" * 5000, "c.toml:1: not TOML"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_refused_with_its_line(load, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(text)


def test_the_file_takes_a_dotted_name_and_a_list_as_set_does(load):
    in_the_file = load('nics = "x, y"\n[floors]\nh2d.sync = 20')
    assert in_the_file == load("", "nics=x, y", "floors.h2d.sync=20")


def test_set_takes_a_number_in_hex_as_the_file_does(load):
    assert load("", "partition_key=0x8012") == load("partition_key = 0x8012") == Config(partition_key=0x8012)


def test_the_manual_names_every_setting():
    manual = (ROOT / "docs/reference/settings.md").read_text()
    assert [field.name for field in msgspec.structs.fields(Config) if f"`{field.name}`" not in manual] == []


def test_sizes_are_read_and_written_in_powers_of_1024():
    assert [parse_size(text) for text in ("7", "7B", "4k", "1.5 MiB", "2GB")] == [7, 7, 4096, 3 << 19, 2 << 30]
    assert [format_size(size) for size in (0, 1025, 65536, 1 << 30)] == ["0 B", "1025 B", "64 KiB", "1 GiB"]


def test_dots_in_a_comment_or_in_text_are_no_key(load):
    dots = ".a" * 40
    assert load(f'# {dots}\nlock_dir = "{dots}" # {dots}') == Config(lock_dir=dots)
