"""What differs between two records, with what most often explains a change first."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path, PurePath

from harness.parsers.cpu_features import read_cpu_features
from harness.records import store
from harness.records.history import commit_of
from harness.records.settings import flattened
from harness.schema.record import Difference, Record
from harness.system import logfile

Facts = Iterator[tuple[str, object]]

# These say where things were, or have a topic of their own.
_NOT_SETTINGS = (
    *("name", "source.", "backend", "build.options.", "model.path", "format", "artifact."),
    *("model.projector", "model.draft", "model.adapters", "model.control_vectors"),
)


def diff(a: Record, b: Record) -> tuple[Difference, ...]:
    found = []
    for group in (_outcome, _subject, _placement, _model, _build, _speed, _watch, _settings, _options, _host):
        old, new = ({topic: str(value) for topic, value in group(each) if value is not None} for each in (a, b))
        if group in _LISTS and not (old and new):
            old, new = ({_LISTS[group]: f"{len(side)} recorded"} if side else {} for side in (old, new))
        found += [Difference(topic=topic, a=old.get(topic), b=new.get(topic)) for topic in old | new]
    return tuple(each for each in found if each.a != each.b)


def load_to_compare(path: Path) -> Record:
    """An older record lacks the CPU's features, which its log has."""
    record = (stored := store.read(path)).record
    if not record.run or record.run.cpu_features or not (log := stored.path.with_name("run.log")).is_file():
        return record
    run = record.run.model_copy(update={"cpu_features": read_cpu_features(logfile.from_file(log))})
    return record.model_copy(update={"run": run})


def _outcome(record: Record) -> Facts:
    yield "verdict", record.verdict
    yield "failure", record.failure and f"{record.failure.class_}: {record.failure.summary}"
    yield "kind", record.kind
    yield "commit", commit_of(record) or "unknown"
    yield "backend", record.recipe and record.recipe.backend


def _subject(record: Record) -> Facts:
    yield from ((f"patch {each.name}", each.sha256) for each in (record.source.patches if record.source else ()))
    if artifact := record.artifact:
        yield "artifact", artifact.label
        yield from ((f"declared {name}", value) for name, value in artifact.declared)
        if artifact.image and artifact.kind != "image":
            yield "run in", f"{artifact.image.name} ({artifact.image.id[:12]})"


def _build(record: Record) -> Facts:
    if build := record.build:
        yield from ((f"compiler {name}", each.label) for name, each in build.compilers.items())
        yield "needs", build.needs and build.needs.describe()
        yield "GPU code", build.architectures and ", ".join(build.architectures)
    yield "CPU features", " ".join(record.run.cpu_features) or None if record.run else None
    yield "driver", ", ".join(record.host.drivers) or None
    yield "GPU", ", ".join(gpu.name for gpu in record.host.gpus) or None


def _options(record: Record) -> Facts:
    yield from ((f"option {name}", value) for name, value in (record.build.options if record.build else {}).items())


def _model(record: Record) -> Facts:
    if model := record.model:
        yield "model", f"{model.quantization} {model.sha256}"
        yield "tokenizer", f"{model.tokenizer.pre or model.tokenizer.model} {model.tokenizer.sha256}"
        yield "template", model.chat_template_sha256
    yield "workload", record.workload
    for role in dict.fromkeys(each.role for each in record.extra_models):
        own = ((each.identity.sha256, each.scale) for each in record.extra_models if each.role == role)
        yield role, ", ".join(digest if scale is None else f"{digest} at {scale:g}" for digest, scale in own)


def _placement(record: Record) -> Facts:
    offload = record.offload
    yield "placement", offload.placement
    yield "devices", ", ".join(each.description or each.name for each in offload.devices) or None
    yield "layers placed", offload.layers.placed
    yield "KV cache", offload.kv_cache
    yield "reply", record.run and record.run.reply
    yield "score", record.server and record.server.held_out and f"{record.server.held_out.score:.1%}"


def _watch(record: Record) -> Facts:
    if not (watch := record.watch):
        return
    yield "command", shlex.join(watch.argv)
    yield "expected backend", watch.backend
    yield from ((f"expect.{key}", value) for key, value in watch.expect.model_dump().items())
    yield from ((f"env.{name}", value) for name, value in watch.env.items())
    for number, model in enumerate(watch.models[1:], start=2):
        yield f"model {number}", model.identity and f"{model.identity.filename} {model.identity.sha256}"
        yield f"placement {number}", model.offload.placement
    # Without the version in its name, so that two releases of a library are one topic.
    yield from ((re.sub(r"(\.\d+)+$", "", PurePath(path).name), digest) for path, digest in watch.libraries.items())


def _speed(record: Record) -> Facts:
    for row in record.bench.rows if record.bench and record.kind in ("verify", "bench") else ():
        spread = f" ({min(row.samples):.1f} to {max(row.samples):.1f})" if row.samples else ""
        yield f"speed, {row.title}", row.tokens_per_second and f"{row.tokens_per_second:.1f} tokens/s{spread}"


def _settings(record: Record) -> Facts:
    settings = flattened(record.recipe.model_dump(mode="json")) if record.recipe else {}
    yield from ((key, value) for key, value in settings.items() if not key.startswith(_NOT_SETTINGS))
    yield from ((f"run.env.{name}", value) for name, value in (record.run.env if record.run else {}).items())


def _host(record: Record) -> Facts:
    yield from record.host.model_dump(include={"os", "kernel", "machine", "cpu", "usable_cores"}).items()
    for name in ("libllama.so", "libllama.dylib", "llama-cli"):
        yield name, record.build and record.build.files.get(name)
    yield "harness", record.harness


# Against a side that has none of these, they are counted and not listed.
_LISTS = {_options: "build options", _settings: "recipe settings", _watch: "facts of the watched program"}
