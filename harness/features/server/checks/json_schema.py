"""`server.json_schema`: whether a server holds a reply to a schema that nothing in the prompt hints at."""

import json
from collections.abc import Iterator

from harness.checks.evidence import Evidence
from harness.checks.outcome import Outcome, failed, passed, unavailable
from harness.parsers.server_answers import REQUESTS
from harness.schema.server_api import Completion, Constrained

NAME = "server.json_schema"

# One value fits, so that any model ends.
SCHEMA = {
    "type": "object",
    "properties": {"zq": {"type": "integer", "enum": [417]}},
    "required": ["zq"],
    "additionalProperties": False,
}
_ONLY_FIT = json.dumps({"zq": 417}, separators=(",", ":"))


def check_json_schema(evidence: Evidence) -> Iterator[Outcome]:
    if seen := evidence.read(NAME, Constrained):
        yield _judge(seen.reply)


def _judge(reply: Completion) -> Outcome:
    text = "".join(reply.text.split())
    if text == _ONLY_FIT:
        return passed(NAME, f"the reply fits a schema that the prompt does not mention: {_ONLY_FIT}")
    if reply.finish_reason == "length" and (reply.has_grammar or _ONLY_FIT.startswith(text)):
        return unavailable(NAME, "the reply was cut off before its JSON was whole")
    if reply.keeps_reasoning and _ONLY_FIT in text:
        return unavailable(NAME, "the server's --reasoning-format leaves reasoning in `content`, beside the JSON")
    hint = f"Suspect a proxy that drops response_format, then the chat template and the commit. See {REQUESTS}."
    return failed(NAME, "output", f"the reply {reply.text!r:.100} does not fit the schema in response_format", hint)
