"""Each supported Python gets its dependencies without a compiler, on each supported platform."""

import os
import subprocess
import sys

import pytest

from harness.bundles.wheels import target_for
from tests.support.command import ROOT

pytestmark = pytest.mark.real

PLATFORMS = {"linux-x86_64": "x86_64-manylinux_2_28", "linux-arm64": "aarch64-manylinux_2_28"}
PLATFORMS["macos-arm64"] = "aarch64-apple-darwin"


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14", "3.15"])
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("pins", [["--constraint", "constraints.txt"], []], ids=["make", "pip"])
def test_the_dependencies_resolve_to_wheels(python, platform, pins):
    """uv does the resolving, because pip evaluates markers for this host alone."""
    target = target_for(platform, python)
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "pyproject.toml",
        "--only-binary=:all:",
        "--no-header",
        *pins,
    ]
    command += ["--python-version", target.python, "--python-platform", PLATFORMS[platform], "--no-python-downloads"]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0", "UV_NATIVE_TLS": "1", "UV_PYTHON": sys.executable}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count("google-re2==") + done.stdout.count("pyre2==")) == (0, 1), done.stderr


def test_logs_are_read_and_secrets_hidden_with_the_other_re2(tmp_path):
    """macOS gets pyre2 from Python 3.15 on."""
    install = ["-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", "--target", tmp_path]
    subprocess.run([sys.executable, *install, "pyre2"], check=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env["PYTHONPATH"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", "import re2; re2.contains"], env=env, check=True)
    tests = ["tests/parsers", "tests/test_redaction.py", "tests/records/test_secrets.py"]
    subprocess.run([sys.executable, "-m", "pytest", "--quiet", *tests], cwd=ROOT, env=env, check=True)
