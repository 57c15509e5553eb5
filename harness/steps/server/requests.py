"""The checks that a server of ours and a server that already runs have in common, cheapest first."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.checks.placement.expectations import holds_words
from harness.checks.server import identity, template
from harness.checks.server.identity import Adapter, Meta, Props, Wanted
from harness.checks.server.template import SAMPLES, SYSTEM_TEXT, Prompt, Sample
from harness.checks.tokenizer import Original, compare
from harness.models.gguf_file import Model
from harness.models.template import TemplateError, renderings
from harness.observers.listener import Listener
from harness.programs.endpoint import Endpoint, RequestError
from harness.recipe.server_inputs import ServerInputs
from harness.records.recorder import Attempt
from harness.schema.recipe import CANARY, CANARY_REPLY
from harness.steps.server.held_out import Scoring
from harness.system import files

HEALTH, PLACEMENT, TOKENIZER, CHAT = (f"server.{name}" for name in ("health", "placement", "tokenizer", "chat"))
REQUESTS = "requests.jsonl"

Steps = Sequence[tuple[str, Callable[[], Outcome | None]]]


def run_steps(attempt: Attempt, steps: Steps, explain: Callable[[RequestError], Outcome]) -> None:
    """Up to the first failure. `explain` says what a request's failure means."""
    for name, step in steps:
        try:
            outcome = step()
        except RequestError as error:
            outcome = explain(error)
        if outcome:
            attempt.add([outcome.named(name).at("server")])
            if outcome.failure:
                return


def explain_request(error: RequestError) -> Outcome:
    if error.timed_out:
        return failed("", "timeout", str(error), "Raise run.timeout if the model is large or the device slow.")
    if error.status is None:
        return failed("", "crash", f"the server stopped answering: {error}", "Read the end of the server's log.")
    if error.status in (401, 403):
        return failed("", "usage", f"the server wants an API key: {error}", "Give --api-key, or server.api_key_env.")
    if "context" in str(error):
        return failed("", "output", f"a request failed: {error}", "Use a larger context (run.context, or -c).")
    return failed("", "output", f"a request failed: {error}", f"Check that this is llama-server. See {REQUESTS}.")


def await_health(endpoint: Endpoint, is_ready_to_ask: Callable[[], bool]) -> Outcome:
    """`is_ready_to_ask` raises if there is no point in waiting."""
    started = time.monotonic()
    while time.monotonic() - started < endpoint.timeout:
        try:
            if is_ready_to_ask():
                endpoint.text("/health", logged=False)
                return passed(HEALTH, f"healthy after {time.monotonic() - started:.1f} s")
        except RequestError as error:
            if error.status != 503:
                raise
        time.sleep(0.05)
    raise RequestError(f"the server was still loading after {endpoint.timeout} s", timed_out=True)


@dataclass
class Checks:
    attempt: Attempt
    endpoint: Endpoint
    inputs: ServerInputs
    model: Model | None
    original: Original | None
    beside: Path | None
    listener: Listener | None = None

    def identity(self, commit: str | None, is_the_file: Callable[[str], bool | None]) -> Outcome:
        props = self.endpoint.field(Props, "/props")
        self.attempt.note_server(build_info=props.build_info, model_path=props.model_path)
        meta = self.endpoint.field(Meta, "/v1/models", at=["data", 0, "meta"])
        same_file, wanted = is_the_file(props.model_path), None
        if model := self.model:
            size = sum(tensor.bytes for header in model.headers for tensor in header.tensors)
            wanted = Wanted(model.identity.filename, model.identity.tokenizer.vocab_size, size, same_file)
        return identity.judge_identity(props, meta, wanted, commit)

    def adapters(self) -> Outcome | None:
        """The model's hash says nothing of an adapter that changes its weights."""
        try:
            loaded = self.endpoint.field(list[Adapter], "/lora-adapters")
        except RequestError as error:
            if error.status not in (404, 501):
                raise
            return undecided(identity.ADAPTERS, "without /lora-adapters, nothing shows whether an adapter is applied")
        named, cwd = self.inputs.adapters, self.listener and self.listener.cwd
        if cwd:
            own_names = {Path(path).resolve(): path for path in named}
            for each in loaded:
                path = cwd / each.path
                if each.scale and self.listener and self.listener.may_have_another(path):
                    return identity.changed_since_start(identity.ADAPTERS, each.path)
                each.path = own_names.get(path.resolve(), str(path))
        outcome = identity.judge_adapters(loaded, named)
        if outcome and outcome.check.status == "pass":
            if absent := [path for path in named if not Path(path).is_file()]:
                return undecided(identity.ADAPTERS, f"{absent[0]} is not on this host, and cannot be hashed")
            self.attempt.note_server(adapters={path: files.sha256(Path(path)) for path in named})
        return outcome

    def answers(self) -> Steps:
        """The steps after health, identity and placement."""
        scoring = Scoring(self.attempt, self.endpoint, self.inputs, self.beside)
        return ((TOKENIZER, self._tokenizer), (template.NAME, self._template), (CHAT, self._chat), *scoring.steps())

    def _tokenizer(self) -> Outcome | None:
        if self.original is None:
            return None
        compared = compare(self.original, self.endpoint.tokenize)
        files.write_text(self.attempt.folder / f"{TOKENIZER}.observed.json", compared.model_dump_json())
        return compared.judge(TOKENIZER)

    def _template(self) -> Outcome:
        sources = {
            "the recipe's": self.inputs.template,
            "the original's": self.original.template if self.original else None,
            "the model's": self.model.headers[0].text("tokenizer.chat_template") if self.model else None,
        }
        whose, text = next(((whose, text) for whose, text in sources.items() if text), ("", ""))
        if not text:
            why = (
                "the GGUF has no chat template, so the server may guess ChatML" if self.model else "no model was given"
            )
            return undecided(template.NAME, f"{why}; name the right template in server.template")
        try:
            samples = list(self._samples(renderings(text, list(SAMPLES.values()), self._variables())))
        except TemplateError as error:
            return undecided(template.NAME, f"Jinja cannot render {whose} chat template: {error}")
        (self.attempt.folder / template.OBSERVED).write_bytes(TypeAdapter(list[Sample]).dump_json(samples))
        if lines := template.diff(samples):
            files.write_text(self.attempt.folder / template.DIFF, "\n".join([*lines, ""]))
        return template.judge_template(samples, whose)

    def _variables(self) -> dict[str, Any]:
        props = self.endpoint.field(Props, "/props")
        variables: dict[str, Any] = {}
        for name in ("bos_token", "eos_token"):
            own = self.model.headers[0].number(f"tokenizer.ggml.{name}_id") if self.model else None
            fallback = getattr(props, name) if own is None else self.endpoint.piece(own)
            variables[name] = (getattr(self.original, name) or "") if self.original else fallback
        recipe = self.attempt.recipe
        for flag, value in pairwise((*recipe.run.args, *(recipe.server.args if recipe.server else ()))):
            if flag.replace("_", "-") == "--chat-template-kwargs":
                with suppress(ValueError, TypeError):
                    variables |= json.loads(value)
            elif flag.replace("_", "-") == "--reasoning-effort":
                variables |= dict.fromkeys(("reasoning_effort", "reasoning_strength"), value)
        return variables

    def _samples(self, texts: list[list[str]]) -> Iterator[Sample]:
        tokenize = self.endpoint.tokenize
        asks_for_bos = self.model.headers[0].metadata.get("tokenizer.ggml.add_bos_token") if self.model else None
        added = tokenize("", add_special=True)
        bos = self.model.headers[0].number("tokenizer.ggml.bos_token_id") if self.model and asks_for_bos else None
        bos = added[0] if added and asks_for_bos is None else bos
        for (name, messages), own in zip(SAMPLES.items(), texts, strict=True):
            # Where a template has no place for a system message, the server moves it into the user's.
            if own and (messages[0]["role"] != "system" or SYSTEM_TEXT in own[0]):
                prompt = self.endpoint.apply_template(messages)
                wanted = [Prompt(text, template.with_added_tokens(tokenize(text), bos)) for text in own]
                yield Sample(name, wanted, Prompt(prompt, tokenize(prompt, add_special=True)))

    def _chat(self) -> Outcome:
        recipe, endpoint = self.attempt.recipe, self.endpoint
        wanted = (CANARY_REPLY if self.model and recipe.model.path == CANARY else None, recipe.expect.reply)
        before = endpoint.exact_tokens_counted()
        for how in ("plain", "streamed"):
            messages = [{"role": "user", "content": recipe.run.prompt}]
            reply = endpoint.chat(messages, recipe.run.tokens, recipe.run.seed, stream=how == "streamed")
            if not (reply.finish_reason and (reply.text or reply.thinking)):
                return failed(CHAT, "output", f"the {how} completion has no text, or no end", f"See {REQUESTS}.")
            if lacking := [words for words in wanted if words and not holds_words(reply.text, words)]:
                hint = "Check the prompt and expect.reply. A model that thinks first needs more run.tokens."
                return failed(CHAT, "output", f"the {how} reply {reply.text!r:.120} lacks {lacking[0]!r}", hint)
        if before is not None and not (endpoint.tokens_counted() or 0) > before:
            hint = "Check that one server is behind this URL."
            return failed(CHAT, "output", "/metrics did not count the tokens that were generated", hint)
        metrics = "/metrics is off, or too coarse" if before is None else "/metrics counted them"
        return passed(CHAT, f"plain and streamed: {(reply.text or reply.thinking)!r:.80}; {metrics}")
