"""`check-server` from the command line, on the stand-in server, with the audit of each record."""

import pytest

FULL = ("--expect", "full", "--set", "expect.software_device=true")


@pytest.mark.parametrize(("load", "expect"), [("cpu", ("--expect", "none")), ("software", FULL)], ids=["cpu", "full"])
def test_a_server_that_is_placed_as_expected_passes(harness, stand_ins, canary, tmp_path, load, expect):
    with stand_ins.server(canary, tmp_path / "server.log", "--metrics", load=load) as server:
        result = harness("check-server", server.url, "--model", canary, "--log", server.log, *expect, "--json", code=0)
    statuses = {result.check(f"server.{name}")["status"] for name in ("identity", "placement", "template", "chat")}
    assert statuses == {"pass"}
    assert harness.audit(result) == ("sound", "pass")


def test_a_server_that_fell_back_to_the_cpu_fails(harness, stand_ins, canary, tmp_path):
    with stand_ins.server(canary, tmp_path / "server.log", load="fallback") as server:
        result = harness("check-server", server.url, "--model", canary, "--log", server.log, *FULL, "--json", code=1)
    assert (result.failure["class"], result.check("server.placement")["status"]) == ("placement", "fail")
    assert harness.audit(result) == ("sound", "fail")
