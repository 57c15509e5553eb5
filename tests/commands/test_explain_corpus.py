"""`explain` on the labelled logs of `--log-corpus`."""

import pytest

from harness import explain
from tests.support.logs import WRAPPINGS, explained

SHORT = 5000  # characters; longer logs are only read whole

# The fields that `explain` gets wrong, by log. The test also fails when one becomes right: remove it then.
KNOWN_MISSES = {
    "build-unsupported-gnu-one-line.log": {"failure"},
    "cann-2025-output-on-cpu-assert.log": {"placement", "backend"},
    "chatml-fallback-2025-go-template.log": {"failure"},
    "draft-2026-range-check-no-free-memory.log": {"failure"},
    "grammar-2026-request-fails.log": {"failure"},
    "hf-404-2026-mirror.log": {"failure"},
    "hf-https-unsupported-2026.log": {"failure"},
    "hip-2026-tensor-split-meta-device.log": {"backend"},
    "mmproj-mismatch-2026-mtmd.log": {"failure"},
    "no-backends-2025-python.log": {"failure"},
    "projector-empty-type-2025-old-mmproj.log": {"failure"},
    "projector-unknown-2026-koboldcpp.log": {"failure"},
    "rpc-2026-version-mismatch.log": {"failure"},
    "vulkan-2026-device-lost-out-of-memory.log": {"failure"},
    "vulkan-2026-windows-spill-claims-full.log": {"backend"},
}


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


def test_a_log_is_read_as_labelled(labelled_log):
    read = labelled_fields(explain(labelled_log.path))
    wrong = {key for key in read if read[key] != labelled_log.label[key]}
    assert wrong == KNOWN_MISSES.get(labelled_log.path.name, set()), read
    if wrong:
        pytest.xfail(f"explain misreads: {', '.join(sorted(wrong))}")


def test_wrapping_a_log_changes_nothing_and_cutting_it_never_makes_it_full(labelled_log):
    text = labelled_log.text
    if len(text) >= SHORT:
        pytest.skip("the log is too long to read in every form")
    plain = labelled_fields(explained(text))
    for name, wrap in WRAPPINGS.items():
        assert labelled_fields(explained(wrap(text))) == plain, name
    assert labelled_log.label["placement"] == "full" or "full" not in placements_of_parts(text)
