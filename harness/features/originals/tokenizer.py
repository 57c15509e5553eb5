"""Compare llama.cpp's token ids with those of the model's original tokenizer."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from harness.builds.binaries import Binaries
from harness.errors import StageError
from harness.features.run.prepare_model import ModelPreparer, PreparedModel
from harness.models.gguf_file import Model
from harness.models.safetensors_folder import has_tensors
from harness.programs.clean_environment import Sandbox
from harness.programs.token_ids import tokenize, tokenizing
from harness.schema.build import SERVER, TOKENIZE
from harness.schema.model import Original, TokenizerSettings
from harness.schema.observation import TokenComparison
from harness.system.progress import Progress


def compare_tokenizer(
    original: Original, model: Path, binaries: Binaries, box: Sandbox, logs: Path, progress: Progress
) -> TokenComparison:
    log = logs / "tokenize.log"
    with progress.step("Comparing the tokenizer with the original's"):
        if binaries.has(TOKENIZE) or not binaries.has(SERVER):
            return compare_tokens(original, partial(tokenize, binaries.command(TOKENIZE), model, box, log))
        with tokenizing(binaries.command(SERVER), model, box, log) as ask:
            return compare_tokens(original, ask)


def compare_tokens(original: Original, tokenize: Callable[[str], list[int]]) -> TokenComparison:
    return TokenComparison(original=original.ids, found={text: tokenize(text) for text in original.ids})


def compare_settings(preparer: ModelPreparer, prepared: PreparedModel) -> TokenizerSettings:
    """The converter corrects some models on purpose, so what it makes of the original is allowed too."""
    original, weights = prepared.original, prepared.weights
    assert original
    found, template = _settings_of(prepared.model, original)
    allowed, templates = (
        original.settings,
        {each.strip() for each in (original.template, *original.other_templates) if each},
    )
    differs = any(allowed[key] and value not in allowed[key] for key, value in found.items())
    if weights and has_tensors(weights.files) and (differs or template not in (templates or {template})):
        with suppress(StageError):  # `weights` reports that
            converted, its_template = _settings_of(preparer.convert(weights), original)
            allowed = allowed | {
                key: sorted({*allowed[key], value}) for key, value in converted.items() if allowed[key]
            }
            templates |= {its_template} if templates else set()
    return TokenizerSettings(
        found=found, allowed=allowed, has_its_template=template in templates if templates else None
    )


def _settings_of(model: Model, original: Original) -> tuple[dict[str, int], str]:
    header = model.headers[0]
    values = {key: header.metadata.get(f"tokenizer.ggml.{key}") for key in original.settings}
    found = {key: int(value) for key, value in values.items() if isinstance(value, int)}
    return found, (header.text("tokenizer.chat_template") or "").strip()
