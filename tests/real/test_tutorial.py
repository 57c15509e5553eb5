import pytest

from tests.support.command import ROOT
from tests.support.pages import blocks_in, run_script

pytestmark = pytest.mark.real


def test_the_tutorial_as_it_is_written(cpu_build):
    shown = rest = run_script("".join(blocks_in(ROOT / "docs/tutorial.md")))
    for words in ("READY", "PASS", "FAIL  placement: expected offload full, found none", '"class"', "SOUND", "ALTERED"):
        _, found, rest = rest.partition(words)
        assert found, shown
