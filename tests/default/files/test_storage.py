import socket

import pytest

from hva.files.storage import decode_text, write_atomically
from hva.model.errors import UsageError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "n1", "x=1 # 5 °C\n", "a,SKIP,,,,5 °C", "n1 # µs\n", 'x,NA,,,," €5 — Größe\n'])
def test_a_short_file_reads_alike_in_every_encoding(text, encoding):
    assert decode_text(text.replace("\n", "\r\n").encode(encoding), "f") == text


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "gbk"])
def test_a_comment_in_another_code_page_leaves_the_rest_whole(encoding):
    assert decode_text("# ЃЃ ошибка\na,NA\n".encode(encoding, "ignore"), "f").endswith("\na,NA\n")


def test_a_program_is_not_a_text_file():
    with pytest.raises(UsageError, match=r"f:\d+: this is not a text file"):
        decode_text(b"\x7fELF\2\1\1" + bytes(57), "f")


def test_a_descriptor_of_ours_is_written_even_if_it_cannot_be_opened_again():
    """Nor can another user's pipe, as under sudo, or the journal's socket."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        write_atomically(f"/dev/fd/{ours.fileno()}", b"page", "output")
        ours.sendall(b", and it stays open")
        assert theirs.recv(100) == b"page, and it stays open"
