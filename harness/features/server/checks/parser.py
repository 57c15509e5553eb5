"""Whether the server parses what its chat template renders back to the same reply, reasoning and tool call."""

from collections.abc import Iterator

from harness.checks.evidence import target_of
from harness.checks.outcome import Outcome, failed, passed, unavailable, undecided
from harness.checks.scope import CheckRule, Scope
from harness.llama_flags import TEMPLATE
from harness.parsers.answers import are_same_calls
from harness.schema.parser import Recital, Recitals
from harness.schema.recipe import CANARY

NAME, OBSERVED = "server.parser", "parser"
_HINT = (
    "Drop --skip-chat-parsing if it is set. Otherwise try a newer llama.cpp, or a corrected template with "
    f"--chat-template-file. {OBSERVED}.observed.json has what the model wrote, and what came back. "
    "If your application can live with it, add parser to server.unchecked."
)


def judge_parser(seen: Recitals) -> Outcome:
    if seen.error:
        return undecided(NAME, f"the generated model could not be asked: {seen.error}. See {OBSERVED}.log")
    if not seen.recitals:
        return unavailable(NAME, seen.why_none or "nothing was tried")
    for each in seen.recitals:
        if fault := _fault(each, seen.reasoning_format):
            how = f"{each.name}{', streamed,' if each.is_streamed else ''}"
            return failed(NAME, "output", f"the server does not parse {how} as its template writes it: {fault}", _HINT)
    names = ", ".join(dict.fromkeys(each.name for each in seen.recitals))
    return passed(NAME, f"what the chat template writes is parsed back, plain and streamed: {names}")


def _fault(recital: Recital, reasoning_format: str) -> str | None:
    meant, parsed = recital.meant, recital.parsed
    if parsed is None:
        return recital.error or "no answer"
    if not are_same_calls(parsed.calls, meant.calls):
        calls = ", ".join(f"{each['name']}({each['arguments']})" for each in parsed.calls)
        return (
            f"the call is {calls!r:.200}" if calls else f"there is no call, and the content is {parsed.content!r:.200}"
        )
    # These formats leave the thought and its tags in the content, on purpose.
    is_raw = reasoning_format in ("none", "deepseek-legacy")
    if not (meant.content in parsed.content if is_raw else meant.content == parsed.content):
        return f"the content is {parsed.content!r:.200}"
    # A prompt may hold the first words of the thought.
    lead = "".join(parsed.reasoning.removesuffix(meant.reasoning).split())
    is_same = parsed.reasoning.endswith(meant.reasoning) and recital.cue.endswith(lead) and "<" not in lead
    if not is_same and not (is_raw and meant.reasoning in parsed.content):
        return f"the reasoning is {parsed.reasoning!r:.200}"
    return None


def _judge(scope: Scope) -> Iterator[Outcome]:
    if (seen := scope.read(OBSERVED, Recitals)) and (seen.recitals or seen.why_none or seen.error):
        yield judge_parser(seen)


def _applies(scope: Scope) -> bool:
    """The canary's own template has nothing to parse."""
    is_own = scope.verifies or ((target := target_of(scope)) and target.is_own)
    if not (is_own and scope.serves and scope.workload.uses_template):
        return False
    recipe = scope.recipe
    return recipe.model.path != CANARY or bool(TEMPLATE.values(recipe.server_words, recipe.run.env))


ROWS = (CheckRule(NAME, "server", _judge, _applies, since=6),)
