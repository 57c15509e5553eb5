"""The exit status when a standard stream is closed, full or unread."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.command import COMMAND, FIXTURES

PASSES = ["explain", FIXTURES / "logs/lavapipe-full.jsonl", "--json"]
FAILS = [*PASSES, "--expect", "none"]


@pytest.mark.parametrize(
    ("redirection", "args", "code"),
    [
        (">/dev/full", PASSES, 3),
        (">/dev/full", ["--help"], 3),
        (">/dev/full", FAILS, 1),
        ("2>/dev/full", PASSES, 0),
        ("2>/dev/full", ["verify", "--no-such-flag"], 2),
        (">&-", PASSES, 0),
        ("<&- >&- 2>&-", FAILS, 1),
        ("<&-", ["explain", "-"], 4),
    ],
)
def test_the_status_is_right_and_there_is_no_traceback(redirection, args, code):
    if "full" in redirection and not Path("/dev/full").exists():
        pytest.skip("this system has no /dev/full")
    done = subprocess.run(["sh", "-c", f'"$@" {redirection}', "-", *COMMAND, *args], capture_output=True, check=False)
    assert (done.returncode, b"Traceback" in done.stderr) == (code, False)
    assert (b"could not write" in done.stderr) == (redirection == ">/dev/full")


@pytest.mark.parametrize(("args", "code"), [(["--version"], 0), (["verify", "no-such-recipe"], 2)])
def test_a_pipe_without_a_reader_changes_no_status(args, code):
    reading, writing = os.pipe()
    os.close(reading)
    assert subprocess.call([*COMMAND, *args], stdout=writing, stderr=writing) == code
    os.close(writing)
