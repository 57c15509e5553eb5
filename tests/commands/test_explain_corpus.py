"""`explain` on the labelled logs of `--log-corpus`."""

import pytest
from typer.testing import CliRunner

from harness import explain
from harness.cli.main import app
from tests.support.logs import WRAPPINGS, explained

SHORT = 5000  # characters; longer logs are only read whole


def labelled_fields(found):
    return {
        "placement": found.offload.placement,
        "backend": found.offload.backend,
        "claimed": found.offload.layers.claimed,
        "total": found.offload.layers.total,
        "software": any(device.software for device in found.offload.devices),
        "failure": found.failure and found.failure.class_,
    }


def placements_of_parts(text):
    """Return the placements of every start and every end of a log that is cut at a line about loading."""
    lines = [line for line in text.splitlines(keepends=True) if any(map(line.__contains__, ("load", "buffer", "spl")))]
    parts = (part for at in range(len(lines)) for part in (lines[:at], lines[at:]))
    return {explained("".join(part)).offload.placement for part in parts}


def assert_advice(found, label):
    advice = f"{found.failure.summary} {found.failure.hint}".lower() if found.failure else ""
    assert any(each.lower() in advice for each in label.get("advice_has", [""])), advice
    assert not [each for each in label.get("advice_lacks", ()) if each.lower() in advice], advice


def test_a_log_is_read_as_labelled(labelled_log):
    read = labelled_fields(explain(labelled_log.path))
    assert read == {key: labelled_log.label[key] for key in read}


def test_the_advice_and_the_exit_code_are_as_labelled(labelled_log):
    label = labelled_log.label
    for expect in (None, "full") if label["failure"] else ():
        assert_advice(explain(labelled_log.path, expect=expect), label)
    if "exit" in label:
        result = CliRunner().invoke(app, ["explain", str(labelled_log.path), "--expect", "full"])
        assert result.exit_code == label["exit"], result.output


def test_wrapping_a_log_changes_nothing_and_cutting_it_never_makes_it_full(labelled_log):
    text = labelled_log.text
    if len(text) >= SHORT:
        pytest.skip("the log is too long to read in every form")
    plain = labelled_fields(explained(text))
    for name, wrap in WRAPPINGS.items():
        found = explained(wrap(text))
        assert labelled_fields(found) == plain, name
        assert_advice(found, labelled_log.label)
    assert labelled_log.label["placement"] == "full" or "full" not in placements_of_parts(text)
