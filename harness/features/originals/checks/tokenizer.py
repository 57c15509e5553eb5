"""Whether llama.cpp cuts text into the tokens that the model was trained on."""

import re
from collections.abc import Collection, Iterable, Iterator

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.schema.base import Frozen
from harness.schema.observation import TokenComparison

NAME, OF_SERVER = "tokenizer", "server.tokenizer"

# The special ids, and whether they are added, do not change how a text is cut.
_OVERRIDE = re.compile(r"(tokenizer\.ggml\.(?!add_\w+_token=|\w+_token_id=)\w+)=")
_HINT = (
    "Check tokenizer.ggml.pre and any --override-kv, or convert again with this commit. If it was just converted, the "
    "fault is in llama.cpp's converter or tokenizer, unless transformers rewrote tokenizer.json when it saved the "
    "model."
)

PROBES = {
    "contractions": "Hello world, it's a test. DON'T you think they'll've SEEN it?",
    "accents": "Caf\u00e9 cr\u00e8me, na\u00efve \u00c5ngstr\u00f6m, Stra\u00dfe, se\u00f1or, \u0141\u00f3d\u017a",
    "cjk": "\u4f60\u597d\uff0c\u4e16\u754c\u3002\u3053\u3093\u306b\u3061\u306f \uc548\ub155\ud558\uc138\uc694",
    "scripts": "\u041f\u0440\u0438\u0432\u0435\u0442, \u0645\u0631\u062d\u0628\u0627 \U0001f999\U0001f680!",
    "digits": "7 42 123 1234 1234567, 3.14159 and 2024-01-31 cost $1,000.50 (x2  99)",
    "whitespace": "one  two   three\tfour\n\nfive \n six.\n\n\nSeven\r\neight   ",
    "code": "def f(x_1):\n    return {'a': x_1 ** 2}  # ok\n\tif (a->b != c[0]) { camelCase(); } // /usr/bin",
}
_NAMES = {text: name for name, text in PROBES.items()}


class Original(Frozen):
    """What transformers made of the model's own files."""

    ids: dict[str, list[int]]
    """For each of the probes, and for its special tokens."""
    template: str | None
    bos_token: str | None
    eos_token: str | None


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
        if probe not in accepted:
            found, wanted = compared.found[text], compared.original[text]
            summary = f"the tokenizer differs from the original's on {text!r:.200}: {found} in place of {wanted}"
            every = ", ".join(dict.fromkeys(each for text, each in differing.items() if text in compared.found))
            return failed(
                name,
                "output",
                summary,
                f"{_HINT} If your texts are not like that, set model.accept_probes to [{every}].",
            )
    same = f"{len(compared.original) - len(differing)} probes have the original tokenizer's ids"
    if len(differing) == len(compared.original):
        return undecided(name, "the tokenizer differs on every probe, and the recipe accepts them all")
    return passed(
        name, f"{same}; ACCEPTED as different: {', '.join(dict.fromkeys(differing.values()))}" if differing else same
    )
