"""Paths that a command is told to write to."""

import errno
import os
import resource
from pathlib import Path

import pytest
from typer.testing import CliRunner

from harness.cli.main import app
from harness.features.arithmetic.checks.plan import Design
from harness.features.arithmetic.generated import write_generated
from harness.models.canary import write_damaged_canary
from harness.system import files

FILES = [
    *("report --output", "pin master --source . --output", "bundle cpu --output", "tune --output"),
    *("tune --csv", "bench --csv", "compare --csv", "bisect --csv"),
]


def refusal(line):
    done = CliRunner().invoke(app, line.split())
    assert done.exit_code == 2, done.output
    return done.output


@pytest.mark.parametrize("command", FILES)
@pytest.mark.parametrize(("path", "cause"), [(".", "a folder"), ("site", "a folder"), ("pipe", "not a regular file")])
def test_what_is_no_file_is_refused(command, path, cause):
    Path("site").mkdir()
    os.mkfifo("pipe")
    assert f"{path} is {cause}" in refusal(f"{command} {path}")


@pytest.mark.parametrize("command", [*FILES, "model canary --output", "build cpu --export"])
def test_a_path_under_a_file_is_refused(command):
    Path("file").touch()
    assert "file is not a folder" in refusal(f"{command} file/a/b")


def test_the_gates_summary_is_no_folder():
    assert "is a directory" in refusal("gate --summary .")


def test_a_file_is_replaced_and_a_new_folder_is_made():
    Path("logs").mkdir()
    Path("old.html").write_text("old")
    for name in ("old.html", "new/report.html"):
        assert CliRunner().invoke(app, ["report", "--output", name]).exit_code == 0
        assert "<html" in Path(name).read_text()


@pytest.mark.parametrize("path", [".", "absent/a", "file/a"])
def test_an_error_names_the_file_and_not_its_scratch_copy(path):
    Path("file").touch()
    with pytest.raises(OSError, match=f"'{path}'$"):
        files.write_text(Path(path), "")


@pytest.mark.parametrize("write", [write_damaged_canary, lambda path: write_generated(path, Design(("F16",)))])
def test_a_model_that_does_not_fit_says_why(write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"m\.gguf") as raised:
            write(Path("m.gguf"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, list(Path().glob("*m.gguf*"))) == (errno.EFBIG, [])
