"""Fixtures for llama-cpp-python. Its wheel is made of the sdist's Python files and a build of the same commit."""

import subprocess
import sys
import tarfile
import zipfile

import pytest

from harness import load_recipe
from harness.builds.source import download_sdist

METADATA = "Metadata-Version: 2.1\nName: llama_cpp_python\nVersion: 0.3.38\n" + "".join(
    f"Requires-Dist: {name}\n" for name in ("typing-extensions", "numpy", "diskcache", "jinja2")
)
FOR_THE_SERVER = ("uvicorn", "fastapi", "pydantic-settings", "sse-starlette", "starlette-context<0.4", "pyyaml")


@pytest.fixture(scope="session")
def wheel_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("binding")
    with tarfile.open(download_sdist(load_recipe().source.from_[-1], folder, None)) as tar:
        members = (each for each in tar if each.isfile() and each.name.split("/")[1] == "llama_cpp")
        sources = {each.name.partition("/")[2]: tar.extractfile(each).read() for each in members}

    def make(build):
        path = tmp_path_factory.mktemp("wheel") / "llama_cpp_python-0.3.38-py3-none-any.whl"
        libraries = [each for each in build.glob("lib*") if "impl" not in each.name and "common" not in each.name]
        about = {"METADATA": METADATA, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n", "RECORD": ""}
        with zipfile.ZipFile(path, "w") as wheel:
            for name, content in (
                sources | {f"llama_cpp_python-0.3.38.dist-info/{k}": v for k, v in about.items()}
            ).items():
                wheel.writestr(name, content)
            for library in libraries:
                wheel.write(library, f"llama_cpp/lib/{library.name}")
        return path

    return make


@pytest.fixture(scope="session")
def cpu_wheel(wheel_of, cpu_build):
    return wheel_of(cpu_build)


@pytest.fixture(scope="session")
def binding_python(cpu_wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, cpu_wheel, *FOR_THE_SERVER], check=True)
    return folder / "bin/python"
