"""Compare llama.cpp's token ids with those of the model's original tokenizer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.builds.binaries import Binaries
from harness.models.gguf_file import Model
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


def compare_settings(original: Original, model: Model) -> TokenizerSettings:
    header = model.headers[0]
    values = {key: header.metadata.get(f"tokenizer.ggml.{key}") for key in original.settings}
    template = (header.text("tokenizer.chat_template") or "").strip()
    return TokenizerSettings(
        found={key: int(value) for key, value in values.items() if isinstance(value, int)},
        allowed=original.settings,
        has_its_template=template == original.template.strip() if original.template else None,
    )
