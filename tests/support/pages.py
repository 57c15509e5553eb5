"""The manual's pages, and the commands in them."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.command import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks_in(page, language="sh"):
    return [textwrap.dedent(each) for each in re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", page.read_text())]


def run_script(script):
    """Run a page's commands as a reader would, in bash. Each must exit 0. Return what they printed."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-ec", script], env=env, text=True, check=False, **streams)
    assert done.returncode == 0, done.stdout
    return done.stdout


def commands_in(page):
    """Return the arguments of each line that starts `llama-harness`."""
    lines = (line.strip() for script in blocks_in(page) for line in script.splitlines())
    return [
        shlex.split(line.partition(" || ")[0], comments=True)[1:] for line in lines if line.startswith("llama-harness ")
    ]


def anchors_in(page):
    text = re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)}
