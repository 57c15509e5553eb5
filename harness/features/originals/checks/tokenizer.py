"""Whether llama.cpp cuts text into the tokens that the model was trained on."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.schema.model import PROBES, TokenizerSettings
from harness.schema.observation import TokenComparison
from harness.schema.recipe import Recipe

NAME, SETTINGS, OF_SERVER = "tokenizer", "tokenizer.settings", "server.tokenizer"

# The special ids, and whether they are added, do not change how a text is cut.
_OVERRIDE = re.compile(r"(tokenizer\.ggml\.(?!add_\w+_token=|\w+_token_id=)\w+)=")
_HINT = (
    "Check tokenizer.ggml.pre and any --override-kv, or convert again with this commit. If it was just converted, the "
    "fault is in llama.cpp's converter or tokenizer, unless transformers rewrote tokenizer.json when it saved the "
    "model."
)
_LOSES_HANGUL = (
    "llama.cpp's WordPiece tokenizer keeps only the first letter of each Hangul syllable, so the model cannot read "
    "Korean. Converting again will not help."
)

_CJK = ("chinese", "japanese", "korean")
_KOREAN = PROBES["korean"]
_FIRST_LETTERS = "".join(unicodedata.normalize("NFD", each)[0] for each in _KOREAN)
_NAMES = {text: name for name, text in PROBES.items()} | {
    _FIRST_LETTERS: "korean",
    "{chinese}{japanese} {korean}".format_map(PROBES): "cjk",  # the one probe of older records
}


def check_tokenizer(evidence: Evidence) -> Iterator[Outcome]:
    if (compared := evidence.read(NAME, TokenComparison)) is None:
        return
    recipe = recipe_of(evidence)
    outcome = judge_tokenizer(NAME, compared, recipe.model.accept_probes)
    # llama-tokenize ignores --override-kv. A server's own tokenizer is compared later.
    key = overridden_key([*recipe.run.args, *recipe.run.env.values()])
    is_compared_later = recipe.server and evidence.record.kind == "verify"
    if key and not (outcome.failure or is_compared_later):
        outcome = undecided(NAME, f"the run overrides {key}; `verify` with a `server` section compares what then runs")
    yield outcome


def check_server_tokenizer(evidence: Evidence) -> Iterator[Outcome]:
    if compared := evidence.read(OF_SERVER, TokenComparison):
        yield judge_tokenizer(OF_SERVER, compared, recipe_of(evidence).model.accept_probes)


def overridden_key(words: Iterable[str]) -> str | None:
    """Return a tokenizer key that these llama.cpp arguments override, or None."""
    return next((found[1] for word in words if (found := _OVERRIDE.search(word))), None)


def judge_tokenizer(name: str, compared: TokenComparison, accepted: Collection[str] = ()) -> Outcome:
    if not any(compared.original.values()):
        return undecided(name, "the original tokenizer gave no tokens")
    differing = {
        text: _NAMES.get(text, "added-tokens")
        for text, ids in compared.original.items()
        if compared.found.get(text) != ids
    }
    for text, probe in differing.items():
        if not _is_accepted(probe, accepted):
            found, wanted = compared.found[text], compared.original[text]
            summary = f"the tokenizer differs from the original's on {text!r:.200}: {found} in place of {wanted}"
            every = ", ".join(dict.fromkeys(each for text, each in differing.items() if text in compared.found))
            loses_hangul = text == _KOREAN and found == compared.found.get(_FIRST_LETTERS)
            cause = _LOSES_HANGUL if loses_hangul else _HINT
            return failed(
                name,
                "output",
                summary,
                f"{cause} If your texts are not like that, set model.accept_probes to [{every}].",
            )
    same = f"{len(compared.original) - len(differing)} probes have the original tokenizer's ids"
    if len(differing) == len(compared.original):
        return undecided(name, "the tokenizer differs on every probe, and the recipe accepts them all")
    return passed(
        name, f"{same}; ACCEPTED as different: {', '.join(dict.fromkeys(differing.values()))}" if differing else same
    )


def _is_accepted(probe: str, accepted: Collection[str]) -> bool:
    """`cjk` stands for its three scripts."""
    names = {*accepted, *(_CJK if "cjk" in accepted else ())}
    return names.issuperset(_CJK if probe == "cjk" else [probe])


def check_settings(evidence: Evidence) -> Iterator[Outcome]:
    if seen := evidence.read(SETTINGS, TokenizerSettings):
        yield judge_settings(seen, recipe_of(evidence))


def judge_settings(seen: TokenizerSettings, recipe: Recipe) -> Outcome:
    """A wrong end token cuts every reply short or never ends one, and a wrong template only makes replies worse."""
    changes = {
        "bos" if "bos" in key else "eos": f"tokenizer.ggml.{key} is {value}, not {' or '.join(map(str, allowed))}"
        for key, value in seen.found.items()
        if (allowed := seen.allowed.get(key)) and value not in allowed
    }
    if seen.has_its_template is False and not (recipe.server and recipe.server.template):
        changes["template"] = "the chat template is another"
    if wrong := [text for name, text in changes.items() if name not in recipe.model.accept_changes]:
        hint = f"Convert it again. If that was done on purpose, set model.accept_changes to [{', '.join(changes)}]."
        return failed(SETTINGS, "model-file", f"the GGUF differs from its original: {'; '.join(wrong)}", hint)
    if changes:
        return passed(SETTINGS, f"ACCEPTED as changed: {'; '.join(changes.values())}")
    return passed(
        SETTINGS, f"the special tokens {'and the chat template ' * bool(seen.has_its_template)}are the original's"
    )
