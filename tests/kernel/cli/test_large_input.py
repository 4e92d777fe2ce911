"""An input that is too large is refused before it is held."""

import os
import subprocess

import pytest

from quiesce import InvalidInput, admin
from quiesce.admin import _export
from tests.support import QUIESCE, kernel_with


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("emit a @huge", "huge is longer than 64 MiB"),
        ("emit a --lines", "line 1 of standard input is longer than 64 MiB"),
        ("run -", "standard input is longer than 64 MiB"),
        ("import huge", "huge:1: this is not a line that `quiesce export` writes"),
    ],
)
def test_two_gigabytes_are_refused_within_one_of_memory(tmp_path, command, said):
    with (tmp_path / "huge").open("w+b") as huge:
        huge.truncate(2 << 30)
        limited = ["bash", "-c", 'ulimit -v 1000000; exec "$@"', "-", *QUIESCE, *command.split()]
        done = subprocess.run(limited, cwd=tmp_path, stdin=huge, capture_output=True, text=True, timeout=90)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\n\n"])
async def test_a_long_line_is_imported_only_from_a_sound_export(tmp_path, monkeypatch, line_end):
    monkeypatch.setattr(_export, "_PIECE", 200)
    file, value = tmp_path / "all.jsonl", "é" * 1000
    async with kernel_with(role="client") as kernel:
        await kernel.put("k", value)
        await admin.export(kernel, file)
    sound = file.read_bytes().replace(b"\n", line_end)
    async with kernel_with(role="client") as kernel:
        file.write_bytes(sound.replace("é".encode(), b'"', 1))  # were the line read whole, it would not parse
        with pytest.raises(InvalidInput, match="has been changed"):
            await admin.restore(kernel, file)
        file.write_bytes(sound)
        await admin.restore(kernel, file)
        assert await kernel.get("k") == value


async def test_an_import_from_a_pipe_is_refused_before_it_begins(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    async with kernel_with(role="client") as kernel:
        with pytest.raises(InvalidInput, match="not a regular file"):
            await admin.restore(kernel, tmp_path / "pipe")
