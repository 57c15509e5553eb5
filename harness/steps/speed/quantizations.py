"""A model in several quantizations, and how far each one's predictions are from its own."""

import re
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.checks.process import judge_death
from harness.commands.pipeline import Ready
from harness.errors import StageError
from harness.models.derived import need_room
from harness.models.gguf_file import Model
from harness.parsers.llama_log import read_facts
from harness.programs.flags.command_lines import tool_arguments
from harness.recipe import shipped
from harness.records.recorder import Attempt
from harness.schema.build import PERPLEXITY
from harness.schema.speed import Loss
from harness.system import cache, files, host, locks, logfile, process

_TEXT = shipped.RECIPES / "sets/prose.txt"
_CONTEXT, _MOST_CHUNKS = 128, 64
_RESULT = re.compile(r"Mean +KLD: +(-?[\d.]+) \S+ +([\d.]+).*Same top p: +([\d.]+)", re.DOTALL)


def quantizations(attempt: Attempt, ready: Ready) -> list[tuple[Model, Loss | None]]:
    """The source model comes first, and has no loss."""
    settings, source = attempt.recipe.bench, ready.unquantized
    assert settings
    kinds = [kind for kind in dict.fromkeys(settings.quants) if kind != source.model.identity.quantization]
    models = [ready.workshop.finish(replace(source, quantize=kind), ready.rig.binaries).model for kind in kinds]
    text = attempt.folder / "quality.txt"
    files.write_text(text, "".join(logfile.from_file(Path(settings.text or _TEXT)).pieces).replace("\r\n", "\n"))
    need_room(cache.root(), _CONTEXT * _MOST_CHUNKS * (source.model.identity.tokenizer.vocab_size or 0), "the logits")
    found: list[tuple[Model, Loss | None]] = [(source.model, None)]
    with (
        locks.share_host(attempt),
        TemporaryDirectory(dir=cache.root(), prefix=".logits-") as folder,
        attempt.step("Measuring the loss of quality") as advance,
    ):
        common = ["-f", str(text), "--kl-divergence-base", f"{folder}/base"]
        _perplexity(attempt, ready, source.model, common)
        for model in models:
            advance(len(found), len(models) + 1)
            found.append((model, _loss(_perplexity(attempt, ready, model, [*common, "--kl-divergence"]))))
    return found


def _perplexity(attempt: Attempt, ready: Ready, model: Model, args: list[str]) -> str:
    rig, log = ready.rig, attempt.folder / f"quality-{model.identity.quantization}.log"
    argv: process.Argv = [
        rig.binaries.program(PERPLEXITY),
        *tool_arguments(attempt.recipe, rig.flags, rig.flags_of(PERPLEXITY)),
        *("-m", str(model.path), "-c", str(_CONTEXT), "-b", str(_CONTEXT), "--chunks", str(_MOST_CHUNKS), *args),
    ]
    done = process.run(argv, env=rig.box.env, cwd=rig.box.cwd, timeout=rig.timeout, log=log)
    if done.stopped:
        raise StageError("timeout", "bench", f"{PERPLEXITY} did not end within {rig.timeout} s", "Raise run.timeout.")
    if done.status:
        facts = read_facts(logfile.from_file(log), rig.log_format)
        failure = judge_death(PERPLEXITY, done.status, facts, host.usable_memory()).failure
        assert failure
        raise StageError(failure.class_, "bench", failure.summary, failure.hint, failure.evidence)
    return done.output


def _loss(output: str) -> Loss:
    """The program exits 0 after errors too, so only its result counts."""
    if not (found := _RESULT.search(output, output.rfind("KL divergence statistics"))):
        hint = f"bench.text needs at least {4 * _CONTEXT} tokens. If it has them, read quality-*.log."
        raise StageError("output", "bench", f"{PERPLEXITY} gave no KL divergence", hint)
    return Loss(kl_divergence=float(found[1]), standard_error=float(found[2]), same_top_token=float(found[3]) / 100)
