"""Compare llama.cpp's token ids with those of the model's original tokenizer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.builds.binaries import Binaries
from harness.checks.tokenizer import Original
from harness.programs.clean_environment import Sandbox
from harness.programs.llama_tokenize import tokenize
from harness.schema.build import TOKENIZE
from harness.schema.observation import TokenComparison
from harness.system.progress import Progress


def compare_tokenizer(
    original: Original, model: Path, binaries: Binaries, box: Sandbox, logs: Path, progress: Progress
) -> TokenComparison:
    ask = partial(tokenize, binaries.program(TOKENIZE), model, box, logs / "tokenize.log")
    with progress.step("Comparing the tokenizer with the original's"):
        return compare_tokens(original, ask)


def compare_tokens(original: Original, tokenize: Callable[[str], list[int]]) -> TokenComparison:
    """Tokenize each of the original's texts, up to the first that differs."""
    found = {}
    for text, wanted in original.ids.items():
        found[text] = tokenize(text)
        if found[text] != wanted:
            break
    return TokenComparison(original=original.ids, found=found)
