"""The one screen that ends a command."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.checks.evidence import RUN
from harness.errors import Exit
from harness.features.server.checks.score import describe
from harness.features.speed.checks import reference_speeds
from harness.reports.screens import Row, Screen, speed, upgrade
from harness.reports.text import size
from harness.schema.model import LineageStep, ModelIdentity, Workload
from harness.schema.recipe import CANARY, Recipe
from harness.schema.record import Record, Watch
from harness.schema.results import Check, Citation, Explanation, Failure, Offload
from harness.schema.server import Server

_MOST_EVIDENCE = 6


def of_record(record: Record, path: Path) -> Screen:
    rows: list[Row] = list(upgrade.rows_of(record))
    if record.recipe and record.kind not in ("check-server", "compare", "bisect"):
        rows += [*_subject_rows(record, record.recipe), *_binary_rows(record, record.recipe)]
    rows += offload_rows(record.offload) if record.run or (record.kind == "check-server" and not record.router) else ()
    rows += _run_rows(record)
    rows += (
        failure_rows(record.failure)
        if record.failure and not (record.comparison and record.failure.stage == "compare")
        else ()
    )
    word, headline = headline_of(record)
    return Screen(word, headline, (*rows, *speed.lines_of(record), ("record", str(path))), speed.table_of(record))


def of_explanation(found: Explanation, expected: bool) -> Screen:
    offload = found.offload
    rows = [("backend", offload.backend), *offload_rows(offload)] if offload.backend else []
    rows += [
        ("routes to", f"{name}: {each.verdict}, placement {each.offload.placement}")
        for name, each in found.models.items()
    ]
    if found.failure:
        headline = f"{found.failure.class_}: {found.failure.summary}"
        return Screen("FAIL", headline, (*rows, *failure_rows(found.failure)))
    rows += evidence_rows(offload.evidence)
    for each in found.failed_tries:
        rows += [("earlier", f"a start with other settings failed: {each.summary}"), *evidence_rows(each.evidence[:1])]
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
        *_left_out_rows(model),
    ]
    return Screen("", model.filename, tuple(rows))


def headline_of(record: Record) -> tuple[str, str]:
    word, headline = _headline(record)
    gaps = f"; not checked: {', '.join(record.not_checked)}" if word == "PASS" and record.not_checked else ""
    return word, (upgrade.answer_of(record) or headline) + gaps


def _headline(record: Record) -> tuple[str, str]:
    if record.failure:
        return "FAIL", f"{record.failure.class_}: {record.failure.summary}"
    if record.verdict == "inconclusive":
        word = "INTERRUPTED" if record.exit_code == Exit.INTERRUPTED else "INCONCLUSIVE"
        doubts = [check.detail for check in record.checks if check.status == "inconclusive"]
        return word, "; ".join(dict.fromkeys(doubts or (check.detail for check in record.checks)))
    if record.kind in ("compare", "bisect"):
        return "FOUND" if record.kind == "bisect" else "PASS", record.checks[-1].detail
    if record.watch:
        return "PASS", next(check.detail for check in record.checks if check.name == RUN)
    name = record.recipe.name if record.recipe else record.kind
    if record.kind != "build" and record.recipe and record.recipe.run.emulate:
        name += f", on an emulated {record.recipe.run.emulate}"
    return ("BUILT", f"{name}: nothing was run") if record.kind == "build" else ("PASS", name)


def _subject_rows(record: Record, recipe: Recipe) -> Iterator[Row]:
    source, build, artifact = record.source, record.build, record.artifact
    if artifact:
        yield artifact.kind, f"{artifact.name}, sha256 {artifact.sha256}"
    if artifact and artifact.image and artifact.kind != "image":
        yield "run in", f"{artifact.image.name}, sha256 {artifact.image.id}"
    if source:
        yield "commit", f"{source.commit}{f' ({source.tag})' if source.tag else ''}"
        yield from (("patched by", f"{each.name}, sha256 {each.sha256[:16]}") for each in source.patches)
    elif artifact:
        declared = ", ".join(f"{name} {value}" for name, value in artifact.declared if value)
        yield "commit", f"unknown{f'; the binaries declare {declared}' if declared else ''}"
    elif build:
        yield "commit", f"unknown: binaries from {build.bin_dir}"
    else:
        yield "commit", f"{recipe.source.commit} (not built)"


def _binary_rows(record: Record, recipe: Recipe) -> Iterator[Row]:
    build, artifact = record.build, record.artifact
    how = ""
    if build and (compiler := build.compilers.get("CXX")):
        how = f", {compiler.id} {compiler.version}, {'reused' if build.reused else 'built now'}"
    yield "backend", f"{recipe.backend}{how}"
    if build and record.kind == "build":
        yield "binaries", build.bin_dir
    if build and build.corrections:
        yield "corrected", " ".join(build.corrections)
    if build and build.architectures:
        yield "gpu code", ", ".join(build.architectures)
    if build and build.needs and (artifact or record.kind == "build"):
        yield "needs", build.needs.describe()
    if recipe.run.emulate and record.kind != "build":
        yield "EMULATED", f"on qemu's {recipe.run.emulate}, which does not stand for hardware"
    yield from _cpu_rows(record)


def _cpu_rows(record: Record) -> Iterator[Row]:
    variants = record.build.cpu_features if record.build else {}
    if len(variants) > 1:
        yield "cpu variants", ", ".join(name.removeprefix("ggml-cpu-") for name in variants)
    only = next(iter(variants.values())) if len(variants) == 1 else ()
    if (record.artifact or record.kind == "build") and (used := only or (record.run and record.run.cpu_features)):
        yield "cpu code", " ".join(used)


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
        is_remote = record.server and record.server.is_model_unverified
        yield "model", _describe_model(model) + (", NOT VERIFIED to be the server's file" if is_remote else "")
        if model.lineage:
            yield "made by", ", then ".join(map(_step, model.lineage))
        yield from _left_out_rows(model)
    for extra in record.extra_models:
        scale = "" if extra.scale is None else f", scale {extra.scale:g}"
        placed = f", placement {extra.offload.placement}" if extra.offload else ""
        yield extra.role, f"{extra.identity.filename}, sha256 {extra.identity.sha256[:16]}{scale}{placed}"
    yield from _answer_rows(record)
    if record.server:
        yield from _server_rows(record.server)
    if line := record.deployment:
        yield "deployed at", line.address
        yield "", f"added: {', '.join(line.added)}{'; left out: ' * bool(line.left_out)}{', '.join(line.left_out)}"
    for each in record.router.models if record.router else ():
        hashed = f"sha256 {each.sha256[:16]}" if each.sha256 else "not hashed"
        gaps = f"; not checked: {', '.join(each.not_checked)}" if each.not_checked else ""
        yield "routes to", f"{each.name}: {each.verdict}, {hashed}, placement {each.placement}{gaps} ({each.record})"
    yield from check_rows(record.checks)


def _answer_rows(record: Record) -> Iterator[Row]:
    passed = {each.name: each.detail for each in record.checks if each.status in ("pass", "confirmed")}
    if record.workload not in (None, Workload.CHAT):
        yield "workload", str(record.workload)
    if "weights" in passed:
        yield "weights", passed["weights"]
    if "tokenizer" in passed and record.recipe and record.recipe.model.accept_probes:
        yield "tokenizer", passed["tokenizer"]
    if "tokenizer.settings" in passed and record.recipe and record.recipe.model.accept_changes:
        yield "settings", passed["tokenizer.settings"]
    if record.run and (reply := record.run.reply or passed.get("reply")):
        yield "reply", reply[:200]
    if "vision" in passed:
        yield "vision", passed["vision"]
    recipe = record.recipe
    is_known = not recipe or recipe.model.path == CANARY or recipe.expect.reply
    if "reply" in passed and record.verdict == "pass" and not (is_known or passed.keys() & {"outputs", "server.score"}):
        needed = "--deep" if "tokenizer" in passed else "model.original and --deep"
        was_tried = any(each.name == "outputs" for each in record.checks)
        advice = "" if was_tried else f" To judge it, add {needed}, or set expect.reply."
        yield "", f"The reply was NOT JUDGED.{advice}"


def _describe_model(model: ModelIdentity) -> str:
    remembered = " (remembered)" if model.sha256_remembered else ""
    return f"{model.filename}, {model.architecture} {model.quantization}, sha256 {model.sha256[:16]}{remembered}"


def _left_out_rows(model: ModelIdentity) -> Iterator[Row]:
    return (("LEFT OUT", part) for part in model.left_out)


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
    passed = list(dict.fromkeys(each.name for each in checks if each.status == "pass" and each.name not in against))
    of_server = [name.removeprefix("server.") for name in passed if name.startswith("server.")]
    own = ", ".join(passed[: len(passed) - len(of_server)])
    if passed:
        yield "passed", "; ".join(filter(None, [own, f"the server's {', '.join(of_server)}" if of_server else ""]))


def failure_rows(failure: Failure) -> Iterator[Row]:
    yield from evidence_rows(failure.evidence)
    yield "try", failure.hint


def evidence_rows(evidence: tuple[Citation, ...]) -> Iterator[Row]:
    for index, each in enumerate(evidence[:_MOST_EVIDENCE]):
        yield "" if index else "evidence", f"{each.file}:{each.line}: {' '.join(each.text.split())}"
