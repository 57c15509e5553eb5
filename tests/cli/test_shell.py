"""The command in a shell: help, completion and colour."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pexpect
import pytest
import typer

from harness.cli.main import app
from tests.support.command import COMMAND, FIXTURES, need

COMMANDS = typer.main.get_command(app).commands


def test_the_version_is_the_packages(harness):
    assert harness("--version", code=0).stdout == f"llama-harness {version('llama-harness')}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example_with_flags_that_exist(name):
    command = COMMANDS[name]
    example = shlex.split(re.search(rf"Example: .*?llama-harness {name} ?(.*)", command.help, re.DOTALL)[1])
    assert command.make_context(name, example).params


@pytest.mark.parametrize(
    ("typed", "offered"), [("ver", "verify"), ("verify vulkan-", "vulkan-software"), ("build cpu --pin v0", "v0.7.0")]
)
def test_bash_completes(typed, offered):
    script = f"""
        PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH
        eval "$(llama-harness --show-completion)"
        COMP_WORDS=(llama-harness {typed}) COMP_CWORD={len(typed.split())}
        _llama_harness_completion llama-harness
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output([need("bash"), "-c", script], text=True) == f"{offered}\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_follows_no_color(monkeypatch, no_color):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    log = FIXTURES / "logs/lavapipe-ffn-on-cpu.log"
    screen = pexpect.run(shlex.join([*COMMAND, "explain", str(log), "--expect", "full"]))
    assert b"llvmpipe" in screen
    assert bool(re.search(rb"\x1b\[(\d+;)*3\dm", screen)) == (not no_color)


def test_help_imports_nothing_heavy():
    script = "import sys, harness.cli.main; print({'pydantic', 'numpy', 'yaml', 'psutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_has_left_changes_no_exit_code(flags):
    with subprocess.Popen(
        [*COMMAND, "explain", FIXTURES / "logs/lavapipe-full.jsonl", *flags], stdout=subprocess.PIPE
    ) as command:
        command.stdout.close()
    assert command.returncode == 0
