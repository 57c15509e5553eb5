"""The user's client, and the held-out set through it or straight to the server."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.checks.outcome import Outcome, failed, passed, undecided
from harness.checks.server import score, template
from harness.programs.endpoint import Completion, Endpoint, RequestError
from harness.programs.user_scripts import ClientError, Program, runnable, scripts_of
from harness.recipe.held_out import Example
from harness.recipe.server_inputs import ServerInputs
from harness.records.recorder import Attempt
from harness.schema.server import Client, Message
from harness.schema.server_settings import HeldOut, ServerSettings
from harness.system import environment

CLIENT = "server.client"

Ask = Callable[[Sequence[Message]], Completion]


@dataclass(frozen=True)
class Scoring:
    attempt: Attempt
    endpoint: Endpoint
    inputs: ServerInputs
    beside: Path | None

    @property
    def settings(self) -> ServerSettings:
        return self.attempt.recipe.server or ServerSettings()

    def steps(self) -> Iterator[tuple[str, Callable[[], Outcome]]]:
        if self.settings.client:
            yield CLIENT, self._try_client
        if self.settings.held_out:
            yield score.NAME, self._score

    @contextmanager
    def _program(self, words: Sequence[str], name: str) -> Iterator[Program]:
        own = {"OPENAI_BASE_URL": f"{self.endpoint.url}/v1", "OPENAI_API_KEY": self.inputs.api_key or "none"}
        env = environment.for_child(
            {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUTF8": "1", **(own if name == "client" else {})}
        )
        argv = runnable(words, name, self.beside if name == "client" else None)
        with TemporaryDirectory(prefix="llama-harness-") as cwd:
            yield Program(argv, env, Path(cwd), self.endpoint.timeout, self.attempt.folder / f"{name}.log")

    def _try_client(self) -> Outcome:
        examples = self.inputs.held_out.examples if self.inputs.held_out else ()
        messages = examples[0].messages if examples else ({"role": "user", "content": self.attempt.recipe.run.prompt},)
        hint = f"Run the client by hand. It must send its request to {self.endpoint.url}/v1, and print the reply."
        hint += " The request must fit run.context."
        with self._program(self.settings.client, "client") as client:
            self.attempt.note_server(client=Client(argv=client.argv, files=scripts_of(client.argv)))
            before, is_counted = self.endpoint.activity(), self.endpoint.exact_tokens_counted() is not None
            try:
                reply = self._through(client, messages)
            except ClientError as error:
                self.endpoint.text("/health")
                return failed(CLIENT, "output", str(error), hint)
        if not reply:
            return failed(CLIENT, "output", "the client printed nothing", hint)
        if is_counted:
            return passed(CLIENT, f"this server generated tokens for it, and it printed {reply!r:.80}")
        if before is not None and self.endpoint.activity() == before:
            return failed(CLIENT, "output", "the client printed a reply, but did not get it from this server", hint)
        return undecided(CLIENT, "nothing shows that the server answered the client: restart it, with --metrics")

    def _through(self, client: Program, messages: Sequence[Message]) -> str:
        """A client may print the server's refusal as if it were a reply."""
        before = self.endpoint.exact_tokens_counted(logged=False)
        reply = client.ask(messages)
        if before is not None and self.endpoint.tokens_counted(logged=False) == before:
            raise ClientError(f"the client printed {reply!r:.120}, but this server generated nothing for it")
        return reply

    @contextmanager
    def _asking(self, held_out: HeldOut) -> Iterator[Ask]:
        if self.settings.client:
            with self._program(self.settings.client, "client") as client:
                yield lambda messages: Completion(self._through(client, messages), "", None)
        else:
            seed = self.attempt.recipe.run.seed
            yield lambda messages: self.endpoint.chat(messages, held_out.tokens, seed, logged=False)

    @contextmanager
    def _matching(self, held_out: HeldOut) -> Iterator[Callable[[Example, str], bool]]:
        if held_out.command:
            with self._program(held_out.command, "scorer") as scorer:
                yield scorer.accepts
        else:
            yield lambda example, reply: score.MATCHES[held_out.match](reply, example.answer)

    def _score(self) -> Outcome:
        held_out, chosen, attempt = self.settings.held_out, self.inputs.held_out, self.attempt
        assert held_out
        assert chosen
        if chosen.titles:
            attempt.notice(f"Taken for a title in {chosen.filename}: line {', '.join(map(str, chosen.titles))}.")
        rows: list[dict[str, Any]] = []
        try:
            for row in self._rows(held_out, chosen.examples):
                rows.append(row)
                with (attempt.folder / score.ANSWERS).open("a", encoding="utf-8") as file:
                    print(json.dumps(row, ensure_ascii=False), file=file)
                if row["error"]:
                    self.endpoint.text("/health")  # raises if the server is gone
        finally:
            answered, right = sum(not row["error"] for row in rows), sum(row["right"] for row in rows)
            result = score.score_of(
                held_out, chosen.filename, chosen.sha256, total=len(chosen.examples), answered=answered, right=right
            )
            attempt.note_server(held_out=result)
        errors = [f"Line {row['line']}: {row['error']}" for row in rows if row["error"]]
        if errors:
            attempt.notice(f"{len(errors)} requests failed and count as wrong. {errors[0]}")
        if cut := sum(row.get("finish_reason") == "length" and not row["right"] for row in rows):
            attempt.notice(f"{cut} wrong replies were cut off at server.held_out.tokens, which is {held_out.tokens}.")
        matches = any(each.check.name == template.NAME and each.check.status == "pass" for each in attempt.outcomes)
        return score.judge_score(result, matches, errors[0] if errors else None)

    def _rows(self, held_out: HeldOut, examples: Sequence[Example]) -> Iterator[dict[str, Any]]:
        with (
            self._asking(held_out) as ask,
            self._matching(held_out) as is_right,
            self.attempt.step(f"Scoring {len(examples)} held-out rows") as advance,
        ):
            for done, example in enumerate(examples):
                advance(done, len(examples))
                try:
                    reply = ask(example.messages)
                except (RequestError, ClientError) as error:
                    yield {**asdict(example), "reply": None, "right": False, "error": str(error)}
                    continue
                said = {"reply": reply.text, "thinking": reply.thinking, "finish_reason": reply.finish_reason}
                yield {**asdict(example), **said, "right": is_right(example, reply.text), "error": None}
