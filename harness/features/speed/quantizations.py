"""Measure how much quality a model loses in each quantization."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.checks.ending import judge_death
from harness.errors import StageError
from harness.models.derived import need_room
from harness.models.gguf_file import Model
from harness.parsers.llama_log import read_facts
from harness.processes.context import Context
from harness.programs.flags.command_lines import tool_arguments
from harness.recipe import shipped
from harness.schema.build import PERPLEXITY
from harness.schema.speed import Loss
from harness.system import cache, files, host, locks, logfile, process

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


def _perplexity(context: Context, model: Model, args: list[str], logits: Path) -> str:
    log, timeout = f"quality-{model.identity.quantization}.log", context.recipe.run.timeout
    argv: process.Argv = [
        *context.binaries.command(PERPLEXITY),
        *tool_arguments(context.recipe, context.flags, context.flags_of(PERPLEXITY)),
        *("-m", str(model.path), "-c", str(_CONTEXT), "-b", str(_CONTEXT), "--chunks", str(_MOST_CHUNKS), *args),
    ]
    done = context.run(argv, log, writes=(logits,))
    if done.stopped:
        raise StageError("timeout", "bench", f"{PERPLEXITY} did not end within {timeout} s", "Raise run.timeout.")
    if done.status:
        facts = context.folder.parse(log, read_facts, context.log_format)
        failure = judge_death(PERPLEXITY, done.status, facts, host.usable_memory()).failure
        assert failure
        raise StageError.from_failure(failure, "bench")
    return done.output


def _loss(output: str) -> Loss:
    """The program exits 0 after errors too, so only its result counts."""
    if not (found := _RESULT.search(output, output.rfind("KL divergence statistics"))):
        hint = f"bench.text needs at least {4 * _CONTEXT} tokens. If it has them, read quality-*.log."
        raise StageError("output", "bench", f"{PERPLEXITY} gave no KL divergence", hint)
    return Loss(kl_divergence=float(found[1]), standard_error=float(found[2]), same_top_token=float(found[3]) / 100)
