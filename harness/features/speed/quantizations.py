"""Measure how much quality a model loses in each quantization."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.checks.ending import judge_ending
from harness.checks.evidence import process_from
from harness.errors import StageError
from harness.models.derived import need_room
from harness.models.gguf_file import Model
from harness.processes.context import Context
from harness.processes.runner import run_tool
from harness.programs.command_lines import tool_arguments
from harness.recipe import shipped
from harness.schema.build import PERPLEXITY
from harness.schema.speed import Loss
from harness.system import cache, files, locks, logfile

_TEXT = shipped.RECIPES / "sets/prose.txt"
_CONTEXT, _MOST_CHUNKS = 128, 64
_RESULT = re.compile(r"Mean +KLD: +(-?[\d.]+) \S+ +([\d.]+).*Same top p: +([\d.]+)", re.DOTALL)


def measure_losses(context: Context, source: Model, models: Sequence[Model]) -> list[Loss]:
    """Return how far each model's predictions are from those of `source`."""
    settings, progress = context.recipe.bench, context.progress
    assert settings
    text = context.folder.path("quality.txt")
    files.write_text(text, "".join(logfile.from_file(Path(settings.text or _TEXT)).pieces).replace("\r\n", "\n"))
    need_room(cache.root(), _CONTEXT * _MOST_CHUNKS * (source.identity.tokenizer.vocab_size or 0), "the logits")
    losses = []
    with (
        locks.share_host(progress),
        TemporaryDirectory(dir=cache.root(), prefix=".logits-") as folder,
        progress.step("Measuring the loss of quality") as advance,
    ):
        common = ["-f", str(text), "--kl-divergence-base", f"{folder}/base"]
        _perplexity(context, source, common, Path(folder))
        for done, model in enumerate(models, start=1):
            advance(done, len(models) + 1)
            losses.append(_loss(_perplexity(context, model, [*common, "--kl-divergence"], Path(folder))))
    return losses


def process_name(model: Model) -> str:
    return f"quality-{model.identity.quantization}"


def _perplexity(context: Context, model: Model, args: list[str], logits: Path) -> Path:
    """Return the log. Where it ran is judged with the rows."""
    name, own = process_name(model), tool_arguments(context.recipe, context.flags, context.flags_of(PERPLEXITY))
    own += ("-m", str(model.path), "-c", str(_CONTEXT), "-b", str(_CONTEXT), "--chunks", str(_MOST_CHUNKS), *args)
    context.folder.write(
        name, seen := run_tool(context.changed(model=model), PERPLEXITY, own, f"{name}.log", writes=(logits,))
    )
    if failure := judge_ending(process_from(context.folder, name, seen)).failure:
        raise StageError.from_failure(failure, "bench")
    return context.folder.path(f"{name}.log")


def _loss(log: Path) -> Loss:
    """The program exits 0 after errors too, so only its result counts."""
    output = files.read_fact(log)
    if not (found := _RESULT.search(output, output.rfind("KL divergence statistics"))):
        hint = f"bench.text needs at least {4 * _CONTEXT} tokens. If it has them, read quality-*.log."
        raise StageError("output", "bench", f"{PERPLEXITY} gave no KL divergence", hint)
    return Loss(kl_divergence=float(found[1]), standard_error=float(found[2]), same_top_token=float(found[3]) / 100)
