"""llama.cpp's own downloads, made by the commands in the pin's Dockerfile and release workflow."""

import os
import re
import shutil
import subprocess
import sys

import yaml

from harness.system import cache

# Only what changes no shipped code: fewer programs, no downloads, and no -Werror, which ccache would count.
OVERRIDES = "-G Ninja -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_CONNECT=OFF -DLLAMA_FATAL_WARNINGS=OFF"
TARGETS = "llama-cli llama-server llama-completion llama-app"


def release_step(tree, job, name):
    """Return the script of a step, for the first entry of its job's matrix."""
    workflow = yaml.safe_load((tree / ".github/workflows/release.yml").read_text())
    job = workflow["jobs"][job]
    values = {f"matrix.{key}": value for key, value in job["strategy"]["matrix"]["include"][0].items()}
    values |= {"env.CMAKE_ARGS": workflow["env"]["CMAKE_ARGS"], "needs.check-release.outputs.tag_name": "b1"}
    script = next(step["run"] for step in job["steps"] if step["name"] == name)
    return re.sub(r"\$\{\{ (\S+) \}\}", lambda found: values[found[1]], script)


def stages(tree):
    """Return the instructions of each stage of the CPU's Dockerfile."""
    text = (tree / ".devops/cpu.Dockerfile").read_text().replace("\\\n", "")
    found = re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM |\Z)", text, re.MULTILINE | re.DOTALL)
    return {name: re.findall(r"^([A-Z]+) (.*)", body, re.MULTILINE) for name, body in found}


def build(tree, script):
    """Run the `cmake -B build` line of a script, and build. Return the folder that holds build/bin."""
    configure = re.search(r"cmake (?:-S \. )?-B build[^;\n]*", script.replace("\\\n", ""))[0]
    folder = cache.folder("tests") / f"official-{tree.name[:12]}"
    folder.mkdir(exist_ok=True)
    if not (folder / "source").exists():
        (folder / "source").symlink_to(tree)
    (folder / "build/CMakeCache.txt").unlink(missing_ok=True)
    env = os.environ | {"CCACHE_BASEDIR": str(folder), "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    commands = f"{configure} -S source {OVERRIDES} && cmake --build build -j {os.cpu_count()} --target {TARGETS}"
    subprocess.run(commands, shell=True, cwd=folder, env=env, check=True)
    return folder


def image(podman, tree, binaries, stage, scratch):
    """Make the image of a stage, on this host's own system libraries in place of Ubuntu's."""
    instructions = stages(tree)[stage]
    copied = [word for kind, text in instructions if kind == "COPY" for word in text.split()[1:-1]]
    patterns = ["*.so*", *("*" if word == "/app/full" else word.rpartition("/")[2] for word in copied)]
    (app := scratch / stage).mkdir()
    for path in {path for pattern in patterns for path in binaries.glob(pattern)}:
        shutil.copy(path, app, follow_symlinks=False)
    changes = [f"{kind} {text}" for kind, text in instructions if kind in ("ENV", "WORKDIR", "ENTRYPOINT")]
    podman.image(f"localhost/{stage}", app, *changes)
    return f"localhost/{stage}"
