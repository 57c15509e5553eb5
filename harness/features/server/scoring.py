"""Run the user's client, and send the held-out set through it or straight to the server."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.checks.requests import is_too_long
from harness.features.server.checks import client, score
from harness.features.server.session import Session
from harness.parsers.answers import are_same_calls
from harness.parsers.server_answers import Completion, RequestError
from harness.programs.user_scripts import ClientError, Program, runnable, scripts_of
from harness.recipe.held_out import Example
from harness.schema.server import Client, ClientRun, Message, ScoredSet
from harness.schema.settings import HeldOut, ServerSettings
from harness.system import environment

Ask = Callable[[Example], Completion]


def try_client(session: Session, settings: ServerSettings) -> None:
    endpoint, held_out = session.endpoint, session.inputs.held_out
    messages = held_out.examples[0].messages if held_out else ({"role": "user", "content": session.recipe.run.prompt},)
    with _program(session, settings.client, "client") as program:
        used = Client(argv=program.argv, files=scripts_of(program.argv))
        before, is_counted = endpoint.activity(), endpoint.exact_tokens_counted() is not None
        try:
            reply = _ask_through(session, program, messages)
            was_idle = not is_counted and before is not None and endpoint.activity() == before
            seen = ClientRun(client=used, is_counted=is_counted, reply=reply, server_was_idle=was_idle)
        except ClientError as error:
            endpoint.text("/health")  # raises if the server is gone
            seen = ClientRun(client=used, is_counted=is_counted, error=str(error))
    session.folder.write(client.NAME, seen)


def score_held_out(session: Session, settings: ServerSettings, held_out: HeldOut) -> None:
    chosen, progress = session.inputs.held_out, session.progress
    assert chosen
    if chosen.titles:
        progress.notice(f"Taken for a title in {chosen.filename}: line {', '.join(map(str, chosen.titles))}.")
    for notice in chosen.notices:
        progress.notice(notice)
    if settings.client and (unsent := sorted({name for each in chosen.examples for name in each.body})):
        progress.notice(f"A client gets only the messages, and not the rows' {', '.join(unsent)}.")
    scored = ScoredSet(filename=chosen.filename, sha256=chosen.sha256, total=len(chosen.examples))
    session.folder.write(score.NAME, scored)
    rows: list[dict[str, Any]] = []
    for row in scored_rows(session, settings, held_out, chosen.examples):
        rows.append(row)
        with session.folder.path(score.ANSWERS).open("a", encoding="utf-8") as file:
            print(json.dumps(row, ensure_ascii=False), file=file)
        if row["error"]:
            session.endpoint.text("/health")  # raises if the server is gone
    if errors := [f"Line {row['line']}: {row['error']}" for row in rows if row["error"]]:
        progress.notice(f"{len(errors)} requests failed and count as wrong. {errors[0]}")
    if cut := sum(row.get("finish_reason") == "length" and not row["right"] for row in rows):
        progress.notice(f"{cut} wrong replies were cut off at server.held_out.tokens, which is {held_out.tokens}.")


def scored_rows(
    session: Session, settings: ServerSettings, held_out: HeldOut, examples: Sequence[Example]
) -> Iterator[dict[str, Any]]:
    with (
        _asking(session, settings, held_out) as ask,
        _matching(session, held_out) as is_right,
        session.progress.step(f"Scoring {len(examples)} held-out rows") as advance,
    ):
        for done, example in enumerate(examples):
            advance(done, len(examples))
            try:
                reply = ask(example)
            except (RequestError, ClientError) as error:
                yield {**asdict(example), "reply": None, "right": False, "error": str(error), "blamed": _blamed(error)}
                continue
            said = {"reply": reply.text, "thinking": reply.thinking, "finish_reason": reply.finish_reason}
            has_calls = example.calls or reply.calls
            right = are_same_calls(reply.calls, example.calls) if has_calls else is_right(example, reply.text)
            yield {**asdict(example), **said, "called": reply.calls, "right": right, "error": None}


def _blamed(error: RequestError | ClientError) -> str:
    if isinstance(error, ClientError) or error.status in (401, 403, 407, 429):
        return "client"
    is_refused = 400 <= (error.status or 0) < 500 and error.status != 408
    return "row" if is_refused or is_too_long(str(error)) else "server"


@contextmanager
def _asking(session: Session, settings: ServerSettings, held_out: HeldOut) -> Iterator[Ask]:
    if settings.client:
        with _program(session, settings.client, "client") as program:
            yield lambda row: Completion(_ask_through(session, program, row.messages), "", None)
    else:
        yield partial(_ask_directly, session, held_out)


def _ask_directly(session: Session, held_out: HeldOut, row: Example) -> Completion:
    tokens, seed = row.body.get("max_completion_tokens", held_out.tokens), session.recipe.run.seed
    return session.endpoint.chat(row.messages, tokens, seed, logged=False, tools=row.tools, fields=row.body)


@contextmanager
def _matching(session: Session, held_out: HeldOut) -> Iterator[Callable[[Example, str], bool]]:
    if held_out.command:
        with _program(session, held_out.command, "scorer") as scorer:
            yield scorer.accepts
    else:
        yield lambda example, reply: score.MATCHES[held_out.match](reply, example.answer)


@contextmanager
def _program(session: Session, words: Sequence[str], name: str) -> Iterator[Program]:
    endpoint, is_client = session.endpoint, name == "client"
    own = {"OPENAI_BASE_URL": f"{endpoint.url}/v1", "OPENAI_API_KEY": session.inputs.api_key or "none"}
    env = environment.for_child({"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUTF8": "1", **(own if is_client else {})})
    argv = runnable(words, name, session.beside if is_client else None)
    with TemporaryDirectory(prefix="llama-harness-") as cwd:
        yield Program(argv, env, Path(cwd), endpoint.timeout, session.folder.path(f"{name}.log"))


def _ask_through(session: Session, program: Program, messages: Sequence[Message]) -> str:
    """Return the client's reply. A client may print the server's refusal as if it were one, so tokens are counted."""
    before = session.endpoint.exact_tokens_counted(logged=False)
    reply = program.ask(messages)
    if before is not None and session.endpoint.tokens_counted(logged=False) == before:
        raise ClientError(f"the client printed {reply!r:.120}, but this server generated nothing for it")
    return reply
