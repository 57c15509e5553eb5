"""The one screen that ends a command."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.checks import reference_speeds
from harness.checks.process import RUN
from harness.checks.server.score import describe
from harness.errors import Exit
from harness.reports.screens import speed
from harness.reports.screens.base import Row, Screen
from harness.reports.text import size
from harness.schema.explanation import Explanation
from harness.schema.model import LineageStep, ModelIdentity
from harness.schema.offload import Offload
from harness.schema.record import Record
from harness.schema.results import Check, Citation, Failure
from harness.schema.server import Server
from harness.schema.watch import Watch

_MOST_EVIDENCE = 6


def of_record(record: Record, path: Path) -> Screen:
    has_placement = record.run or record.kind == "check-server"
    rows = [*_build_rows(record), *(offload_rows(record.offload) if has_placement else ()), *_run_rows(record)]
    rows += failure_rows(record.failure) if record.failure else ()
    word, headline = _headline(record)
    return Screen(word, headline, (*rows, *speed.lines_of(record), ("record", str(path))), speed.table_of(record))


def of_explanation(found: Explanation, expected: bool) -> Screen:
    offload = found.offload
    rows = [("backend", offload.backend), *offload_rows(offload)] if offload.backend else []
    if found.failure:
        headline = f"{found.failure.class_}: {found.failure.summary}"
        return Screen("FAIL", headline, (*rows, *failure_rows(found.failure)))
    rows += evidence_rows(offload.evidence)
    if found.doubt:
        return Screen("INCONCLUSIVE", found.doubt, tuple(rows))
    return Screen("PASS" if expected else "", f"placement {offload.placement}; the log shows no failure", tuple(rows))


def of_model(model: ModelIdentity) -> Screen:
    tokenizer = model.tokenizer
    rows = [
        ("path", model.path or "unknown"),
        ("bytes", f"{model.bytes:,}"),
        ("sha256", model.sha256),
        ("architecture", model.architecture or "none"),
        ("quantization", model.quantization or "none"),
        *(("shard", f"{shard.filename}  {shard.sha256}") for shard in model.shards),
        ("tokenizer", f"{tokenizer.model}, pre-tokenizer {tokenizer.pre or 'none'}, {tokenizer.vocab_size} tokens"),
        ("tokenizer_sha256", tokenizer.sha256 or "none"),
        ("chat_template_sha256", model.chat_template_sha256 or "none: the file has no chat template"),
        *(("declares", f"{key} = {value}") for key, value in model.declared.items()),
        *(("made by", _step(step)) for step in model.lineage),
    ]
    return Screen("", model.filename, tuple(rows))


def _headline(record: Record) -> tuple[str, str]:
    if record.failure:
        return "FAIL", f"{record.failure.class_}: {record.failure.summary}"
    if record.verdict == "inconclusive":
        word = "INTERRUPTED" if record.exit_code == Exit.INTERRUPTED else "INCONCLUSIVE"
        return word, "; ".join(check.detail for check in record.checks if check.status == "inconclusive")
    if record.kind in ("compare", "bisect"):
        return "FOUND" if record.kind == "bisect" else "PASS", record.checks[-1].detail
    if record.watch:
        return "PASS", next(check.detail for check in record.checks if check.name == RUN)
    name = record.recipe.name if record.recipe else record.kind
    return ("BUILT", f"{name}: nothing was run") if record.kind == "build" else ("PASS", name)


def _build_rows(record: Record) -> Iterator[Row]:
    source, build = record.source, record.build
    if record.recipe is None or record.kind in ("check-server", "compare", "bisect"):
        return
    if source:
        yield "commit", f"{source.commit}{f' ({source.tag})' if source.tag else ''}"
    elif build:
        yield "commit", f"unknown: binaries from {build.bin_dir}"
    else:
        yield "commit", f"{record.recipe.source.commit} (not built)"
    compiler = build.compilers.get("CXX") if build else None
    how = (
        f", {compiler.id} {compiler.version}, {'reused' if build.reused else 'built now'}" if build and compiler else ""
    )
    yield "backend", f"{record.recipe.backend}{how}"
    if build and record.kind == "build":
        yield "binaries", build.bin_dir
    if build and build.architectures:
        yield "gpu code", ", ".join(build.architectures)


def offload_rows(offload: Offload) -> Iterator[Row]:
    for device in offload.devices:
        software = ", SOFTWARE DEVICE" if device.software else ""
        described = f": {device.description}" if device.description else ""
        yield "device", f"{device.name}{described}, {size(device.weight_bytes)} of weights{software}"
    if offload.placement == "none":
        yield "device", "none: the CPU alone"
    yield "placement", f"{offload.placement}: {offload.summary}"
    layers = offload.layers
    if layers.claimed is not None or layers.total is not None:
        placed = "an unknown number" if layers.placed is None else layers.placed
        total = "" if layers.total is None else f" of {layers.total}"
        claimed = "" if layers.claimed is None else f"; llama.cpp claims {layers.claimed}"
        yield "layers", f"{placed}{total} on a device{claimed}"


def _run_rows(record: Record) -> Iterator[Row]:
    if record.watch:
        yield from _watch_rows(record.watch)
    elif model := record.model:
        yield "model", _describe_model(model)
        if model.lineage:
            yield "made by", ", then ".join(map(_step, model.lineage))
    if record.run and record.run.reply:
        yield "reply", record.run.reply[:200]
    if record.server:
        yield from _server_rows(record.server)
    yield from check_rows(record.checks)


def _describe_model(model: ModelIdentity) -> str:
    remembered = " (remembered)" if model.sha256_remembered else ""
    return f"{model.filename}, {model.architecture} {model.quantization}, sha256 {model.sha256[:16]}{remembered}"


def _watch_rows(watch: Watch) -> Iterator[Row]:
    for model in watch.models:
        named = _describe_model(model.identity) if model.identity else f"{model.path or 'in memory'}, not hashed"
        yield "model", f"{named}{'' if model.computed else '; loaded, but not used'}"
        yield from ((f"  {label}", value) for label, value in offload_rows(model.offload))


def _step(step: LineageStep) -> str:
    return {
        "download": f"downloading {step.repository}@{(step.revision or '')[:12]}",
        "unpack": f"unpacking {', '.join(step.inputs)}",
    }.get(step.step) or f"{step.tool}{f' of {step.commit[:7]}' if step.commit else ''}"


def _server_rows(server: Server) -> Iterator[Row]:
    if server.pid:
        yield "serving", f"{server.url}/v1 (stop it with: kill {server.pid})"
    else:
        yield "server", f"{server.url}{f', build {server.build_info}' if server.build_info else ''}"
    if server.argv and server.offload.placement != "unknown":
        yield "", f"placement {server.offload.placement}: {server.offload.summary}"
    if server.held_out:
        yield "score", describe(server.held_out)


def check_rows(checks: Sequence[Check]) -> Iterator[Row]:
    for check in checks:
        if check.name == reference_speeds.NAME:
            yield "reference", check.detail
        elif check.status in ("confirmed", "contradicted", "unavailable"):
            yield check.name, check.status if check.status == "contradicted" else f"{check.status}: {check.detail}"
    against = {check.name for check in checks if check.status in ("fail", "inconclusive")}
    if passed := list(
        dict.fromkeys(each.name for each in checks if each.status == "pass" and each.name not in against)
    ):
        of_server = [name.removeprefix("server.") for name in passed if name.startswith("server.")]
        groups = (
            ", ".join(passed[: len(passed) - len(of_server)]),
            of_server and f"the server's {', '.join(of_server)}",
        )
        yield "passed", "; ".join(group for group in groups if isinstance(group, str) and group)


def failure_rows(failure: Failure) -> Iterator[Row]:
    yield from evidence_rows(failure.evidence)
    yield "try", failure.hint


def evidence_rows(evidence: tuple[Citation, ...]) -> Iterator[Row]:
    for index, each in enumerate(evidence[:_MOST_EVIDENCE]):
        yield "" if index else "evidence", f"{each.file}:{each.line}: {' '.join(each.text.split())}"
