"""Programs for `watch` to run, and a short way to run it."""

import subprocess
from pathlib import Path

from tests.support.command import need

ON_LAVAPIPE = {"GGML_VK_VISIBLE_DEVICES": "0"}
FULL = ("--expect", "full", "--set", "expect.software_device=true")

# A program that hands the trace in the file `replayed` to `watch`.
REPLAY = """\
import os, socket, sys
folder = os.environ["HARNESS_TRACE_FOLDER"]
with open(folder + "/trace", "a") as trace:
    trace.write(open("replayed").read())
with socket.socket(socket.AF_UNIX) as call:
    call.connect(folder + "/socket")
    call.send(b"1\\0")
    call.recv(1)
"""


def build_app(path, headers, libraries, *more):
    """Compile llama_app.c, whose first lines list its steps."""
    flags = [*(f"-I{folder}" for folder in headers), f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-pthread"]
    subprocess.run([need("cc"), Path(__file__).with_name("llama_app.c"), "-o", path, *flags, *more], check=True)
    return path


def watch(harness, *command, flags=FULL, env=ON_LAVAPIPE, **options):
    """Every record of `watch` must also be sound."""
    result = harness("watch", *flags, "--json", "--", *command, env=env, **options)
    assert harness.audit(result) == ("sound", result.json["verdict"])
    return result


def placements(result):
    return [(Path(each["path"]).name, each["offload"]["placement"]) for each in result.json["watch"]["models"]]
