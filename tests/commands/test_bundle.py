"""What `bundle` refuses, and how a bundle finds its recipes."""

from pathlib import Path

import pytest

from harness.bundles.launcher import _with_own_recipe
from harness.bundles.wheels import read_installed


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--platform", "windows-x86_64"], "linux-aarch64"),
        (["--python-version", "3.9"], "3.11 or later"),
        (["--have", "absent.txt"], "pip list"),
        (["--set", "run.env.HF_TOKEN=hf_planted_value"], "holds a secret"),
        (["cpu"], "same name"),
    ],
)
def test_bad_input_writes_nothing(harness, project, tmp_path, args, said):
    assert said in harness("bundle", "cpu", *args, "--output", "b.pyz", *project.flags, code=2).stderr
    assert not list(tmp_path.glob("*.pyz"))


@pytest.mark.parametrize("text", ["Package Version\n---- ---\nPyYAML  6.0\n", "\ufeffPyYAML==6.0\r\n-e git+x\r\n"])
def test_either_listing_of_pip(tmp_path, text):
    (tmp_path / "have").write_text(text)
    assert read_installed(tmp_path / "have") == {"pyyaml": "6.0"}


@pytest.mark.parametrize(
    ("given", "run"),
    [
        ("verify --logs hip", "verify /b/recipes/cuda.yaml --logs hip"),
        ("self-test --deep HIP", "self-test --deep /b/recipes/hip.yaml"),
        ("verify own.yaml", "verify own.yaml"),
        ("audit cuda", "audit cuda"),
    ],
)
def test_a_name_stands_for_the_bundles_recipe(given, run):
    assert _with_own_recipe(given.split(), ["cuda", "hip"], Path("/b")) == run.split()
