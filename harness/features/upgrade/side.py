"""What is stored about one side of a comparison, from its recipe and its record."""

from harness.llama_flags import as_flag
from harness.parsers.command_line import by_flag
from harness.records.settings import flattened
from harness.schema.model import Workload
from harness.schema.recipe import Recipe
from harness.schema.record import Record
from harness.schema.upgrade import Answers, Options, Side

_SOURCE_OF_THE_MODEL = {"path", "hf", "revision", "file", "quantize", "imatrix"}
_BESIDE_THE_MODEL = {"workload", "projector", "draft", "adapters", "control_vectors"}


def describe_side(recipe: Recipe, record: Record, options: Options | None, answers: Answers | None) -> Side:
    """`recipe` is as the user gave it, with its secrets hidden."""
    assert record.model and record.build  # noqa: PT018
    server = recipe.server
    keys = {
        "backend": recipe.backend,
        "model": recipe.model.model_dump_json(include=_SOURCE_OF_THE_MODEL),
        **flattened(recipe.model.model_dump(mode="json", include=_BESIDE_THE_MODEL), "model."),
        **flattened(recipe.run.model_dump(mode="json", exclude={"args", "env"}), "run."),
        **flattened(server.model_dump(mode="json", include={"held_out", "client"}) if server else {}, "server."),
        **recipe.run.env,
    }
    settings = {key: str(value) for key, value in keys.items()}
    for flag, *values in by_flag(recipe.server_words):
        settings[as_flag(flag)] = " ".join(filter(None, [settings.get(as_flag(flag)), *values]))
    return Side(
        has_line=bool(server and server.command),
        settings=settings,
        binaries=record.build.files,
        model=record.model.sha256,
        quantization=record.model.quantization,
        ranks=record.workload is Workload.RERANK,
        offload=record.server.offload if record.server and record.server.offload.backend else record.offload,
        checks=record.checks,
        options=options,
        answers=answers,
    )


def label_of(record: Record) -> str:
    assert record.recipe
    source = record.source
    what = f"{source.tag or source.commit[:12]}{', patched' * bool(source.patches)}" if source else None
    return f"{record.recipe.name}, {what or (record.artifact and record.artifact.label)}"
