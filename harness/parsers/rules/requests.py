"""Why one request failed. A server carries on, so these fail a run only if it answers no later request."""

from harness.parsers.failure_rule import crash, output, usage

REQUESTS = (
    output(
        r"prompt is too long|error.*exceeds the available context size|Requested tokens (?:\S+ )?exceed context window"
        r"|is larger than the max context size|truncating input prompt|prompt is too big compared to KV size",
        "the prompt does not fit in the context",
        "Use a larger context ({context}), or a shorter prompt. A server's slots may each get only a share of it.",
    ),
    output(
        r"Context size has been exceeded|llama_decode returned 1\b|error: context shift is disabled"
        r"|could not find a kv cache slot|failed to decode, ret = 1\b|the batch: KV cache is full",
        "the context became full during a request",
        "Use a larger context ({context}), fewer requests at once, or shorter replies.",
    ),
    usage(
        r"input (?:\(\d+ tokens\) )?is too large to process",
        "an input is longer than the micro-batch",
        "Raise the micro-batch ({micro_batch}) and the batch to the length of the longest input.",
    ),
    usage(
        r"failed to parse grammar|error parsing grammar|(?:invalid|unsupported) grammar|grammar does not contain a"
        r"|JSON schema conversion failed|error initializing grammar sampler",
        "a request's grammar cannot be used",
        "Check the grammar. With tools or a JSON schema it is generated: shrink the schemas, above all large "
        "maxLength and maxItems values, which make too many repetitions.",
    ),
    usage(
        r"((?:image|audio|video) input is not supported|model does not support (?:vision input|audio input"
        r"|multimodal req))"
        r"|(rerank input requires --mmproj)",
        "a request holds media that this server cannot read: {}",
        "Start it with the model's projector (--mmproj), which must have an encoder for that kind of input.",
    ),
    usage(
        r"(Failed to (?:load image or audio file|download image)|failed to decode (?:buffer as either|webp).*"
        r"|Unable to read WAV audio.*|number of bitmaps .* does not match.*|URLs are not allowed unless --media-path)",
        "a request's image or audio cannot be read: {}",
        "Send PNG, JPEG, WAV or MP3 data in base64, with one marker in the prompt for each file.",
    ),
    crash(
        r"(failed to (?:encode|decode|process) (?:image|audio|mtmd chunk))",
        "the projector could not compute a request: {}",
        "Memory is the usual cause: use a smaller image. Or lower {image_tokens}. "
        "Or keep the projector on the host ({projector_on_host}).",
    ),
    usage(
        r"((?:tools|tool_choice) param requires --jinja|This server does not support (?:embeddings|reranking)"
        r"|Pooling type 'none' is not OAI compatible|context does not (?:support )?logits computation)",
        "the server was not started for this kind of request: {}",
        "Tools need --jinja, embeddings --embeddings and a --pooling type, and reranking --reranking. An embedding "
        "model cannot generate text.",
    ),
    output(
        r"(output that does not match the expected \S+ format|Failed to parse tool call arguments as JSON"
        r"|Failed to parse input at pos \d+|Invalid diff: )",
        "the server could not parse the model's reply or a tool call: {}",
        "Allow more tokens, since a tool call may have been cut short. Use the model's own chat template, and a "
        "larger quantization if it persists.",
    ),
    usage(
        r"(have inconsistent sequence positions|(?:llama_decode returned|failed to decode, ret =) -1\b"
        r"|error: Invalid input batch)",
        "the program gave llama.cpp a batch that is not valid: {}",
        "Token ids must come from this model's tokenizer, and positions must follow those in the KV cache. In a "
        "binding, reset the context between prompts, and do not share it between threads.",
    ),
    usage(
        r"(failed to spawn server instance)",
        "the router could not start a model: {}",
        "Check that llama-server's own file is still there, and the host's limits on processes and memory.",
    ),
    output(
        r"(Unable to generate parser for this template.*|failed to apply template.*|Jinja Exception: .*)",
        "the chat template refused a request: {}",
        "Send the roles in the order that the template wants, or give another template with --chat-template-file.",
    ),
)

SERVER_ERROR = output(
    # A failed decode. Status 1 alone is none: the server tries again with a smaller batch.
    r"Context size has been exceeded|the batch: KV cache is full|could not find a kv cache slot|: failed to eval"
    r"|llama_decode returned -?1\b|failed to decode, ret = -1\b"
    r"|failed to (?:encode|decode|process) (?:image|audio|mtmd)"
    # llama-server logs the cause of each 500, and often no status.
    r"|got exception: |send_error: .*error: (?:failed to |Unable to save|Invalid input batch|audio stream"
    r"|.*(?:\(\)|TTS .*) failed|.*too large to process|.*larger than the max|.*context shift|.*logits computation)"
    # The status in an access log.
    r'|(?:\[GIN\] [^|]*\||request: [A-Z]+ /\S* \S+|HTTP/[\d.]+\\?") +(50[0234])\b|\bstatus=(50[0234])\b',
    "{}",
    "",
    unless=r'code\\?":(?:4\d\d|50[13])',
)
"""A request that the server could not serve. A later answer does not make up for it."""

BAD_REQUEST = (
    r"^(?!.*(?:input at pos|Invalid diff|type_error\.316))"  # these quote the model's reply, which may hold any word
    r".*(?:json\.exception|Failed to parse (?:messages|tools|tool call arguments)|Jinja Exception|this template"
    r"|failed to apply (?:chat )?template|[Gg]rammar(?! stack)|JSON schema|json_schema"
    r"| is required| must | requires --|Cannot (?:use|specify|have)|Only (?:no echo|one completion)|Missing |Expected "
    r"|[Uu]nsupported (?:param|content)|Unknown reasoning format|Invalid (?:base64|url|tool_choice)"
    r"|input is not supported|does not (?:support|logits)|Failed to (?:load image|download image|tokenize prompt)"
    r"|too large to process|larger than the max|context shift)"
)
"""The mistakes of a client that llama-server answers with 500, and not with 400."""
