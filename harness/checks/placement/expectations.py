"""A placement, held against what was expected of it."""

import re
from collections.abc import Iterator

from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.schema.recipe import Expectations
from harness.schema.results import Device, Offload

_NAME = "placement"


def holds_words(text: str, words: str) -> bool:
    """Whole words in any case, so that `A10` does not match an A100, nor `READY` an `already`."""
    return bool(re.search(rf"(?<![^\W_]){re.escape(words.strip())}(?![^\W_])", text, re.IGNORECASE))


def judge_expectations(offload: Offload, expect: Expectations, backend: str | None, advice: str) -> Outcome:
    """`backend` is the one that must hold any weights that are on a device. None allows every backend.

    `advice` is the hint for weights in the wrong place.
    """
    if offload.placement == "unknown":
        return undecided(_NAME, offload.summary)
    for summary, hint in _mismatches(offload, expect, backend):
        return failed(_NAME, "placement", summary, hint or advice, offload.evidence)
    for gap in _gaps(offload, expect):
        return undecided(_NAME, gap)
    return passed(_NAME, f"{offload.placement}: {offload.summary}")


def only_software(names: str) -> str:
    return f"the only device is a software one, {names}, which computes on the CPU"


def _label(device: Device) -> str:
    return f"{device.name} ({device.description})" if device.description else device.name


def _mismatches(offload: Offload, expect: Expectations, backend: str | None) -> Iterator[tuple[str, str]]:
    software = [device for device in offload.devices if device.software]
    if software and not expect.software_device:
        names = ", ".join(map(_label, software))
        text = only_software(names) if len(software) == len(offload.devices) else f"{names} is a software device"
        yield text, "Run on a real GPU. To test without one, allow a software device, as vulkan-software does."
    if expect.offload not in (None, offload.placement):
        summary = f"expected offload {expect.offload}, found {offload.placement}: {offload.summary}"
        yield summary, ""
    if backend and offload.backend != backend and (offload.devices or expect.offload is None):
        yield (
            f"the weights are on {offload.backend}, not on {backend}",
            "Use the recipe of that backend, or other binaries.",
        )
    if expect.offload == "full" and offload.kv_cache in ("host", "mixed") and not expect.host_kv_cache:
        yield (
            "the weights are on the device, but the KV cache is on the host, so attention runs on the CPU",
            "Drop --no-kv-offload (-nkvo), or allow it with expect.host_kv_cache.",
        )
    yield from _too_few(offload, expect)


def _too_few(offload: Offload, expect: Expectations) -> Iterator[tuple[str, str]]:
    choose = "Choose devices with -dev, or with the driver's variables."
    if expect.device and not offload.devices:
        yield f"no weights are on a device, so none is on a {expect.device}", ""
    for device in offload.devices:
        if expect.device and device.description and not holds_words(_label(device), expect.device):
            yield f"{_label(device)} holds weights, and is not a {expect.device}", choose
    if expect.min_devices and len(offload.devices) < expect.min_devices:
        yield f"{len(offload.devices)} devices hold weights, not the {expect.min_devices} expected", choose
    layers = offload.layers
    most = layers.claimed if layers.placed is None else layers.placed
    if expect.min_layers and most is not None and most < expect.min_layers:
        yield f"{most} layers are on a device, not the {expect.min_layers} expected", ""


def _gaps(offload: Offload, expect: Expectations) -> Iterator[str]:
    for device in offload.devices:
        could_be_software = device.name.startswith(("Vulkan", "SYCL")) and not expect.software_device
        if device.description is None and (expect.device or could_be_software):
            yield f"the log does not say what kind of device {device.name} is"
    if expect.min_layers and offload.layers.placed is None:
        yield "the log does not show how many layers are wholly on a device"
