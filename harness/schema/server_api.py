"""What the steps store for the checks of the API that applications use."""

from dataclasses import dataclass

from harness.schema.base import Frozen
from harness.schema.model import Results


@dataclass(frozen=True)
class Completion:
    """A reply in a chat, whether it came whole or in chunks."""

    text: str
    thinking: str
    finish_reason: str | None
    calls: tuple[dict[str, str], ...] = ()
    """Each function's `name`, and its `arguments` as JSON text."""
    call_ids: tuple[str, ...] = ()
    usage: tuple[int, int] | None = None
    """The tokens of the prompt, and of the reply."""
    cached: int | None = None
    """The prompt's tokens that the server did not compute again."""
    keeps_reasoning: bool = False
    """The server's --reasoning-format leaves reasoning in the text. It tells only if it is asked to be `verbose`."""
    has_grammar: bool = False
    """The server held the reply to a grammar. It tells that in the same way."""


class Gap(Frozen):
    """Why a check's requests cannot show anything on this server."""

    gap: str


class ToolUse(Frozen):
    """A field is null if the requests did not get that far."""

    prompt_tokens: tuple[int, int] | None
    """Without the tools, and with them. Null if the server refuses tools because of --no-jinja."""
    claims_tools: bool = False
    """This and `claims_calls` are what /props says of the template."""
    claims_calls: bool = True
    plain_reply: Completion | None = None
    streamed_reply: Completion | None = None
    was_begun: bool = False
    """The model did not get to the call, so the request began it."""
    shows_result: bool = False
    """The tool's result is in the next prompt."""
    last_reply: Completion | None = None


class Constrained(Frozen):
    reply: Completion


class Streamed(Frozen):
    """The same request, plain and streamed. It is repeated while they differ."""

    plain_replies: tuple[Completion, ...]
    streamed_replies: tuple[Completion, ...]
    template_tags: tuple[str, ...]
    """With which the chat template marks reasoning."""
    has_usage: bool = True
    """The server of llama-cpp-python streams none."""


class Turns(Frozen):
    """Two turns of one conversation, in tokens."""

    first: int
    shared: int
    """How far the second prompt begins like the first."""
    reused: int
    had_other_callers: bool


class Conversations(Frozen):
    tries: tuple[Turns, ...]


class Departure(Frozen):
    """What /slots showed of a stream after its client had left, in generated tokens."""

    asked: int
    first_seen: int | None
    """Null if its slot was never seen at work."""
    last_seen: int | None
    """Null if its slot was not found."""
    is_freed: bool
    seconds: float
    """For how long it was watched."""


class Departures(Frozen):
    tries: tuple[Departure, ...]
    """Empty for a server without /slots."""


class Drafting(Frozen):
    has_draft_model: bool
    kinds: tuple[str, ...] = ()
    """Of speculation, as --spec-type names them."""
    drafted: int = 0
    accepted: int = 0


class Vectors(Frozen):
    """What /v1/embeddings gave, and what is known of the right answer."""

    results: Results | None
    """Null if the server refuses, because it pools nothing."""
    size: int | None
    """This and `pooling` are the GGUF's."""
    pooling: str | None
    served_pooling: str | None
    """The server's --pooling."""
    are_arguments_known: bool
