import os

import pytest

from hva.drivers.gpu.kernels.hiprtc import cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "hva/kernels"


def test_a_key_is_built_once():
    assert cached(["source", "gfx942"], lambda: b"first") == b"first"
    assert cached(["source", "gfx942"], lambda: b"second") == b"first"


@pytest.mark.parametrize("other", [["source", "gfx90a"], ["sourcegfx", "942"], ["source", "gfx942", "7.0"]])
def test_another_key_is_built_anew(other):
    cached(["source", "gfx942"], lambda: b"first")
    assert cached(other, lambda: b"second") == b"second"


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda data: data[:32],
        lambda data: data[:-1],
        lambda data: data + b"x",
        lambda data: data.upper(),
    ],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cached(["key"], lambda: b"first")
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached(["key"], lambda: b"second") == b"second"
    assert cached(["key"], lambda: b"third") == b"second"
    assert list(folder.iterdir()) == [entry]


def test_another_users_entry_is_not_loaded(monkeypatch):
    cached(["key"], lambda: b"theirs")
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert cached(["key"], lambda: b"ours") == b"ours"


def test_a_failed_build_leaves_no_entry():
    with pytest.raises(ZeroDivisionError):
        cached(["key"], lambda: 1 / 0)
    assert cached(["key"], lambda: b"built") == b"built"


def test_a_folder_that_cannot_be_made_only_costs_the_build(tmp_path):
    (tmp_path / "hva").write_text("a file is in the way")
    assert [cached(["key"], lambda: b"first"), cached(["key"], lambda: b"second")] == [b"first", b"second"]


def test_without_a_home_nothing_is_written_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", "relative")
    assert cached(["key"], lambda: b"built") == b"built"
    assert list(tmp_path.iterdir()) == []
