"""Start one side's llama-server, and send it the requests that the other side gets too."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from harness.checks.evidence import process_from
from harness.checks.retrieval import DOCUMENTS, QUERY, TEXTS
from harness.features.arithmetic.sides import fixed_text
from harness.features.run.prepare_model import PreparedModel
from harness.features.server.checks.template import SAMPLES
from harness.features.server.checks.tools import TOOL
from harness.features.server.scoring import scored_rows
from harness.features.server.session import Session
from harness.features.server.template import compare_prompts
from harness.observers.resource_usage import held_memory
from harness.parsers.server_answers import CHAT, COMPLETION, RequestError, read_continuation, shape_of
from harness.parsers.shapes import fields_of
from harness.processes.context import Context
from harness.processes.requests import ask
from harness.processes.server import LiveServer, serve
from harness.recipe.server_inputs import read_inputs
from harness.records.settings import flattened
from harness.schema.model import PROBES, Workload
from harness.schema.recipe import Part
from harness.schema.upgrade import Answers, Reply, Shape, Tokenized
from harness.system import host

_MOST_ROWS = 500
_LIKELY = 64
# A whole batch, small batches, and then one token at a time: each takes other kernels.
_LENGTHS = (96, *range(104, 160, 8), *range(153, 193))


def ask_side(
    context: Context, prepared: PreparedModel, name: str, parts: Collection[Part], sequence: Sequence[int]
) -> Answers:
    """`sequence` are the tokens on which the other side gave its logits, if it has."""
    inputs, found = read_inputs(context.recipe), dict[str, Any]()
    with serve(context, name, inputs.api_key) as live:
        own = (inputs, context.model, prepared.original, prepared.beside, context.workload, context.extras)
        session = Session(context.recipe, context.folder, context.progress, live.endpoint, *own)
        try:
            live.await_health()
            found.update(_fields(session, live, parts, sequence))
        except RequestError as error:
            status = live.failed_request("", error).exit_status
            found["error"] = str(error) if status is None else f"it ended with status {status}; see {name}.log"
    return Answers(**found)


def _fields(
    session: Session, live: LiveServer, parts: Collection[Part], sequence: Sequence[int]
) -> Iterator[tuple[str, object]]:
    workload, props = session.workload, flattened(session.endpoint.field(dict[str, Any], "/props"))
    if workload.generates:
        with suppress(RequestError):  # --help and /props each have a constant in its place
            path = ["generation_settings", "reasoning_format"]
            used = session.endpoint.field(str, COMPLETION, {"prompt": "a", "n_predict": 1}, path)
            props["reasoning_format"] = "deepseek" if used == "auto" else used  # they do the same
    yield "props", {key: f"{value:.6g}" if isinstance(value, float) else str(value) for key, value in props.items()}
    if "tokens" in parts:
        yield "tokens", dict(_tokens(session))
        yield "prompts", dict(_prompts(session)) if workload.uses_template else {}
    if workload.generates and {"logits", "memory"} & set(parts):
        tokens = tuple(sequence or session.endpoint.tokenize(fixed_text(), add_special=True)[: _LENGTHS[-1]])
        room = props.get("default_generation_settings.n_ctx") or len(tokens) + 2
        yield "sequence", tokens
        yield "likely", {n: likely for n in _LENGTHS if n < room - 1 and (likely := _likely(session, tokens[:n]))}
    elif not workload.generates:
        yield "vectors", _vectors(session)
    if "memory" in parts:  # before the requests whose work depends on what the model says
        yield from _memory(live)
    if "api" in parts:
        yield "shapes", {name: _shape(session, name.partition("+")[0], body) for name, body in _requests(workload)}
    if "held_out" in parts and workload.uses_template:
        yield "replies", dict(_replies(session))


def _rows(session: Session) -> Iterator[tuple[str, dict[str, Any]]]:
    for row in (session.inputs.held_out.examples if session.inputs.held_out else ())[:_MOST_ROWS]:
        yield f"line {row.line}", {"messages": row.messages, **({"tools": row.tools} if row.tools else {}), **row.body}


def _tokens(session: Session) -> Iterator[tuple[str, Tokenized]]:
    original = session.original.ids if session.original else {}
    rows = {name: text for name, row in _rows(session) if isinstance(text := row["messages"][-1].get("content"), str)}
    for name, text in (PROBES | rows).items():
        ids = session.endpoint.tokenize(text)
        yield (
            name,
            Tokenized(text=text, ids=tuple(ids), is_original=ids == original[text] if text in original else None),
        )
    yield "added", Tokenized(text="a", ids=tuple(session.endpoint.tokenize("a", add_special=True)))


def _prompts(session: Session) -> Iterator[tuple[str, Tokenized]]:
    known = {each.name: each.matches() for each in compare_prompts(session).samples}
    asked = {name: {"messages": messages} for name, messages in SAMPLES.items()}
    asked |= {"with tools": {"messages": next(iter(SAMPLES.values())), "tools": [TOOL]}, **dict(_rows(session))}
    for name, body in asked.items():
        try:
            text = session.endpoint.field(str, "/apply-template", body, ["prompt"])
        except RequestError as error:
            if not error.status:
                raise
            text = f"(HTTP {error.status})"
        ids = tuple(session.endpoint.tokenize(text, add_special=True))
        yield name, Tokenized(text=text, ids=ids, is_original=known.get(name))


def _likely(session: Session, prompt: Sequence[int]) -> dict[int, float]:
    body = {"prompt": prompt, "n_predict": 1, "n_probs": _LIKELY, "temperature": 0, "cache_prompt": True}
    choices = read_continuation(session.endpoint.text(COMPLETION, body, logged=False), 0).choices
    return choices[0].likely if choices else {}


def _vectors(session: Session) -> tuple[tuple[float | None, ...], ...]:
    results = ask(session.endpoint, session.workload).results
    rows = results.rows if results else ()
    with suppress(RequestError), shape_of(""):  # a model without pooling has no /v1/embeddings
        if session.workload is Workload.EMBEDDING:
            listed = json.loads(session.endpoint.text("/v1/embeddings", {"input": TEXTS}, logged=False))["data"]
            rows += tuple(tuple(each["embedding"]) for each in listed)
    return rows


def _memory(live: LiveServer) -> Iterator[tuple[str, int | None]]:
    """Weights on the host are left out. They need the same room whether they are mapped, copied or repacked."""
    live.examine()
    load, driver = process_from(live.context.folder, live.name, live.seen).log.load, live.seen.driver
    copied = sum(
        each.bytes for name, each in load.weights.items() if name.startswith(("CPU", "AMX")) and "Mapped" not in name
    )
    process = live.running.process()
    held = host.ask(lambda: held_memory(process.pid), None) if process else None
    yield "host_bytes", held and max(1, held - int(copied))
    yield "device_bytes", driver.device_bytes if driver else None


def _requests(workload: Workload) -> Iterator[tuple[str, Mapping[str, object] | None]]:
    """After a + comes what tells requests to one path apart."""
    yield from (
        (path, None)
        for path in ("/health", "/props", "/v1/health", "/v1/models", "/models", "/lora-adapters", "/metrics")
    )
    yield "/tokenize", {"content": "Hello", "with_pieces": True}
    yield "/detokenize", {"tokens": [1]}
    if workload is Workload.EMBEDDING:
        yield from ((path, {"input": QUERY}) for path in ("/embeddings", "/v1/embeddings"))
        yield "/v1/embeddings+base64", {"input": QUERY, "encoding_format": "base64"}
    if workload is Workload.RERANK:
        yield "/v1/rerank", {"query": QUERY, "documents": DOCUMENTS[:2]}
    short = {"max_tokens": 4, "temperature": 0}
    if workload.generates:
        for path in (COMPLETION, "/v1/completions"):
            yield path, {"prompt": QUERY, "n_predict": 4, "ignore_eos": True, **short}
            yield f"{path}+stream", {"prompt": QUERY, "n_predict": 4, "ignore_eos": True, "stream": True, **short}
        yield "/infill", {"input_prefix": "a", "input_suffix": "b", "n_predict": 1}
        yield "/slots", None
    if workload.uses_template:
        chat = {"messages": [{"role": "user", "content": QUERY}], **short}
        yield from (
            (path, chat)
            for path in (CHAT, "/chat/completions", "/apply-template", "/v1/messages", "/v1/messages/count_tokens")
        )
        yield "/v1/responses", {"input": QUERY, "max_output_tokens": 4, "temperature": 0}
        yield f"{CHAT}+stream", {**chat, "stream": True, "stream_options": {"include_usage": True}}
        yield f"{CHAT}+logprobs", {**chat, "logprobs": True, "top_logprobs": 2}
        yield f"{CHAT}+tools", {**chat, "tools": [TOOL]}
        yield f"{CHAT}+json", {**chat, "response_format": {"type": "json_object"}}
        yield f"{CHAT}+mistake", {"messages": "no list"}


def _shape(session: Session, path: str, body: object) -> Shape:
    pieces, status = list[bytes](), 200
    try:
        session.endpoint.text(path, body, on_piece=pieces.append)
    except RequestError as error:
        if not (status := error.status or 0):
            raise
    return Shape(status=status, fields=fields_of(b"".join(pieces).decode(errors="replace")))


def _replies(session: Session) -> Iterator[tuple[str, Reply]]:
    run, server = session.recipe.run, session.recipe.server
    if not (server and server.held_out and session.inputs.held_out):
        said = session.endpoint.chat([{"role": "user", "content": run.prompt}], run.tokens, run.seed)
        yield "prompt", Reply(question=run.prompt, text=said.text or said.thinking)
        return
    for row in scored_rows(session, server, server.held_out, session.inputs.held_out.examples):
        if row["error"]:
            session.endpoint.text("/health")  # raises if the server is gone
        text = json.dumps(row["called"]) if row.get("called") else row["reply"] or ""
        question = str(row["messages"][-1].get("content"))
        yield f"line {row['line']}", Reply(question=question, text=text, right=row["right"], error=row["error"])
