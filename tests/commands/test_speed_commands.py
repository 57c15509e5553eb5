"""`bench` and `compare` that fail, on the stand-ins, with the audit of each record."""

import pytest

from tests.support.command import ONE_SPEED_TEST


@pytest.fixture
def measure(harness, stand_ins):
    return lambda *args, code: harness(*args, "--bin-dir", stand_ins.bin_dir, ONE_SPEED_TEST, "--json", code=code)


def test_bench_fails_for_the_one_row_that_fell_back_to_the_cpu(harness, measure):
    result = measure("bench", "vulkan-software", "--sweep", "env.STAND_IN_LOG=software,fallback", code=1)
    placed, fallen = result.json["bench"]["rows"]
    assert (placed["verdict"], placed["tokens_per_second"]) == ("pass", pytest.approx(1000, rel=0.01))
    assert (fallen["verdict"], fallen["failure"]["class"]) == ("fail", "placement")
    assert harness.audit(result) == ("sound", "fail")


def test_compare_fails_a_slower_side(harness, measure):
    result = measure("compare", "cpu", "cpu", "--parts=speed", "--set-b", "run.env.STAND_IN_SPEED='500'", code=1)
    assert result.failure["class"] == "performance"
    assert harness.audit(result) == ("sound", "fail")
