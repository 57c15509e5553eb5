"""Which workload suits a model, and which program and flags drive it."""

import re
from collections.abc import Iterator, Sequence

from harness.builds.binaries import Binaries
from harness.errors import UsageError
from harness.llama_flags import TEMPLATE
from harness.models.gguf_file import Extra, Model
from harness.programs.flags import Flags
from harness.schema.build import BINDING, COMPLETION, SERVER
from harness.schema.model import ENCODERS, Workload
from harness.schema.recipe import Recipe
from harness.schema.settings import RunSettings

_UNDRIVEN = {
    **dict.fromkeys(("dream", "llada", "llada-moe", "rnd1"), "a diffusion model, which only llama-diffusion-cli runs"),
    **dict.fromkeys(("wavtokenizer-dec", "kokoro", "tiny-voca"), "a model for speech, which gives audio"),
    **dict.fromkeys(("eagle3", "dflash", "gemma4-assistant"), "a draft model, which runs only as model.draft"),
    "clef": "a decision model, which generates no text",
}
_RANK_POOLING = 4
_AS_IT_IS = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
"""A template that passes the prompt on as it is."""
_STORY = "Once upon a time, there was a"
_SERVED = {Workload.EMBEDDING: ("--embeddings",), Workload.RERANK: ("--reranking",), Workload.VISION: ()}


def choose_workload(recipe: Recipe, model: Model, extras: Sequence[Extra]) -> Workload:
    """Raises `UsageError` for a model that no workload can drive, or a recipe that asks what its model cannot do."""
    if not recipe.model.workload and (what := _UNDRIVEN.get(model.identity.architecture or "")):
        hint = "The file may well be sound. To check where it runs, start its own program with `llama-harness watch`."
        raise UsageError(f"{model.identity.filename} cannot be verified: it is {what}", hint)
    workload = recipe.model.workload or _by_the_files(recipe, model, extras)
    server = recipe.server
    if not workload.generates and (recipe.expect.reply or _needs_chat(recipe)):
        hint = "Leave out expect.reply, server.template, server.client and server.held_out, or set model.workload."
        raise UsageError(f"the workload of {model.identity.filename} is {workload}, which gives no text", hint)
    load, quants = (recipe.bench.server, recipe.bench.quants) if recipe.bench else (None, ())
    if (load and not workload.generates) or (
        quants and (not workload.generates or workload is Workload.ENCODER_DECODER)
    ):
        hint = "Leave out bench.server and bench.quants. `verify --deep` measures what a quantization loses."
        raise UsageError(f"the workload of {model.identity.filename} is {workload}, which `bench` times alone", hint)
    if (server or load) and workload is Workload.ENCODER_DECODER:
        hint = f"llama-server never runs an encoder. Verify it without a server, which uses {COMPLETION}."
        raise UsageError(f"{model.identity.filename} has an encoder and a decoder, and cannot be served", hint)
    return workload


def _by_the_files(recipe: Recipe, model: Model, extras: Sequence[Extra]) -> Workload:
    header, kind = model.headers[0], model.identity.architecture
    pooling = header.number(f"{kind}.pooling_type")
    line = recipe.server_words if recipe.server and recipe.server.command else ()
    if (
        pooling == _RANK_POOLING
        or {"--rerank", "--reranking"} & set(line)
        or (not pooling and {"cls.weight", "cls.output.weight"} & set(model.tensor_names))
    ):
        return Workload.RERANK
    if pooling or not has_kv_cache(model):
        return Workload.EMBEDDING
    if kind == "t5":
        return Workload.ENCODER_DECODER
    if any(each.sees for each in extras):
        return Workload.VISION
    words = (*recipe.server_words, *recipe.run.env)
    has_template = any(key.startswith("tokenizer.chat_template") for key in header.metadata)
    is_chat = has_template or _needs_chat(recipe) or any(map(TEMPLATE.has, words))
    embeds = {"--embedding", "--embeddings"} & set(line)
    return Workload.CHAT if is_chat else Workload.EMBEDDING if embeds else Workload.COMPLETION


def has_kv_cache(model: Model) -> bool:
    kind = model.identity.architecture
    return kind not in ENCODERS and model.headers[0].metadata.get(f"{kind}.attention.causal") is not False


def _needs_chat(recipe: Recipe) -> bool:
    return bool((server := recipe.server) and (server.template or server.client or server.held_out))


def programs_for(workload: Workload) -> list[str]:
    """Return what a build needs beside the program that answers a prompt."""
    return [SERVER] if workload in _SERVED else [COMPLETION] if workload is Workload.ENCODER_DECODER else []


def program_for(workload: Workload, binaries: Binaries, has_chat_ui: bool) -> str:
    """Before llama-cli got its chat screen, it was what llama-completion is now."""
    is_old = workload is Workload.ENCODER_DECODER and not has_chat_ui and binaries.main not in (SERVER, BINDING)
    return binaries.main if is_old else next(iter(programs_for(workload)), binaries.main)


def prompt_for(workload: Workload, run: RunSettings) -> str:
    """A model without a template continues a text, and answers the default instruction with empty lines."""
    is_default = run.prompt == RunSettings.model_fields["prompt"].default
    return _STORY if workload is Workload.COMPLETION and is_default else run.prompt


def workload_arguments(workload: Workload, is_served: bool) -> tuple[str, ...]:
    """A server that is checked as such gets plain prompts at /completion, and needs no template for them."""
    if workload in (Workload.COMPLETION, Workload.ENCODER_DECODER):
        return () if is_served else ("--chat-template", _AS_IT_IS)
    return _SERVED.get(workload, ())


def extra_arguments(recipe: Recipe, extras: Sequence[Extra], flags: Flags) -> Iterator[str]:
    own, on_host = [each for each in extras if not each.is_in_arguments], recipe.expected_offload == "none"
    for each in extras:
        if each.role == "projector" and on_host and "--no-mmproj-offload" in flags:
            yield "--no-mmproj-offload"
        if each.role == "draft" and on_host and "-devd" in flags:
            yield from ("-devd", "none")
    for each in own:
        if each.role == "projector":
            yield from (flags.need("--mmproj"), str(each.model.path))
        elif each.role == "draft":
            yield from _draft(each.model, recipe, flags)
    for role, flag in (("adapter", "--lora-scaled"), ("control vector", "--control-vector-scaled")):
        if chosen := [each for each in own if each.role == role]:
            yield from _scaled(flags.need(flag), chosen, flags)


def _draft(draft: Model, recipe: Recipe, flags: Flags) -> Iterator[str]:
    yield from (flags.need("-md"), str(draft.path))
    if recipe.expected_offload != "none":
        yield from (flags.need("-ngld"), "999")
    # llama.cpp tells the other kinds from the file, and would load a plain model without using it.
    kind = "draft-eagle3" if draft.identity.architecture == "eagle3" else "draft-simple"
    is_known = draft.identity.architecture in ("dflash", "gemma4-assistant") or any(
        ".nextn." in each for each in draft.tensor_names
    )
    if flags.mentions("--spec-type", kind) and not is_known and "--spec-type" not in recipe.run.args:
        yield from ("--spec-type", kind)


def _scaled(flag: str, extras: Sequence[Extra], flags: Flags) -> Iterator[str]:
    if not flags.mentions(flag, "FNAME:SCALE"):
        yield from (word for each in extras for word in (flag, str(each.model.path), str(each.scale)))
        return
    if odd := [each.model.path for each in extras if re.search('[,:"]', str(each.model.path))]:
        raise UsageError(f"{flag} cannot take {odd[0]}", "Give it a path without a comma, colon or quote.")
    yield from (flag, ",".join(f"{each.model.path}:{each.scale}" for each in extras))
