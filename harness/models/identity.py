"""Derive a model's identity from its header."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence

from harness.ggml_types import FILE_TYPES, TENSOR_TYPES
from harness.models.header import Array, Header
from harness.schema.model import ModelIdentity, Shard, Tokenizer

_TEMPLATE = "tokenizer.chat_template"
_ORIGIN = re.compile(
    r"general\.(name|author|organization|version|basename|finetune|size_label|quantized_by|license.*|url|doi|uuid"
    r"|repo_url|(source|base_model|dataset)\..+)|quantize\.imatrix\..+"
)
_GUESSED = 1024


def identify(shards: Sequence[Shard], headers: Sequence[Header]) -> ModelIdentity:
    header, split = headers[0], len(shards) > 1
    return ModelIdentity(
        filename=shards[0].filename,
        bytes=sum(shard.bytes for shard in shards),
        sha256=_digest("".join(f"{shard.sha256}\n" for shard in shards)) if split else shards[0].sha256,
        architecture=header.text("general.architecture"),
        quantization=_quantization(headers),
        shards=tuple(shards) if split else (),
        declared={key: text[:1000] for key in header.metadata if _is_origin(key) and (text := header.text(key))},
        tokenizer=_tokenizer(header),
        chat_template_sha256=_template_hash(header),
    )


def _is_origin(key: str) -> bool:
    return key.isprintable() and bool(_ORIGIN.fullmatch(key))


def _tokenizer(header: Header) -> Tokenizer:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    return Tokenizer(
        model=header.text("tokenizer.ggml.model"),
        pre=header.text("tokenizer.ggml.pre"),
        vocab_size=tokens.length if isinstance(tokens, Array) else None,
        sha256=_hash_of_keys(header, "tokenizer.ggml."),
    )


def _template_hash(header: Header) -> str | None:
    """Hash the chat templates. A single one is hashed as its text, to match a chat_template.jinja."""
    template = header.metadata.get(_TEMPLATE)
    if isinstance(template, str) and not any(key.startswith(f"{_TEMPLATE}.") for key in header.metadata):
        return _digest(template)
    return _hash_of_keys(header, _TEMPLATE)


def _hash_of_keys(header: Header, prefix: str) -> str | None:
    # Neither the order of keys nor the width of an integer counts: tools that rewrite a file change both.
    chosen = {key: value for key, value in header.metadata.items() if key.startswith(prefix)}
    text = json.dumps(chosen, sort_keys=True, default=lambda array: (array.length, array.sha256))
    return _digest(text) if chosen else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _quantization(headers: Sequence[Header]) -> str | None:
    declared = headers[0].number("general.file_type")
    if declared is not None and (name := FILE_TYPES.get(declared & ~_GUESSED)):
        return name
    sizes: Counter[int] = Counter()
    for tensor in (tensor for header in headers for tensor in header.tensors):
        sizes[tensor.type] += tensor.bytes
    for kind, _ in sizes.most_common(1):
        return TENSOR_TYPES[kind].name if kind in TENSOR_TYPES else f"type {kind}"
    return None
