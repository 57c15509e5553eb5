"""`server.prompt_cache`: whether the second turn of a conversation reuses the first, with the server's own settings."""

from collections.abc import Iterator

from harness.checks.evidence import Evidence, recipe_of
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.llama_flags import OFF, as_flag
from harness.schema.recipe import Recipe
from harness.schema.server_api import Conversations, Turns

NAME = "server.prompt_cache"

_OFF = "--no-cache-prompt"
_HINT = (
    "Look for cache_prompt in a proxy, or --ctx-checkpoints 0 with a recurrent or sliding-window model. "
    f"If the cache is off on purpose, name {_OFF} in server.args."
)


def is_reused(turns: Turns) -> bool:
    """Half will do: a recurrent or sliding-window model goes back to a checkpoint before the place where they part."""
    return 2 * turns.reused >= turns.first > 0


def is_rewritten(turns: Turns) -> bool:
    return 2 * turns.shared < turns.first


def is_off_on_purpose(recipe: Recipe) -> bool:
    falsy = (name for name, value in recipe.run.env.items() if value.lower() in OFF)
    return _OFF in map(as_flag, (*recipe.server_words, *recipe.run.env)) or "--cache-prompt" in map(as_flag, falsy)


def check_prompt_cache(evidence: Evidence) -> Iterator[Outcome]:
    if not ((seen := evidence.read(NAME, Conversations)) and seen.tries):
        return
    last = seen.tries[-1]
    detail = f"a second turn reused {min(last.reused, last.first)} of the first turn's {last.first} tokens"
    if is_reused(last):
        yield passed(NAME, detail)
    elif is_off_on_purpose(recipe_of(evidence)):
        yield unavailable(NAME, f"{_OFF} turns the cache off: {detail}")
    elif is_rewritten(last):
        yield unavailable(NAME, f"the chat template rewrites earlier turns: {detail}")
    elif all(each.had_other_callers for each in seen.tries):
        yield undecided(NAME, f"{detail}, but other callers may have taken its slot in between")
    else:
        yield failed(NAME, "output", f"each turn processes the conversation again: {detail}", _HINT)
