"""What llama.cpp only warns about, although it does not then run what was asked for. A good load clears none."""

from harness.parsers.failure_rule import device, model_compatibility, output, usage

CHATML = output(
    r"(?:defaulting|falling back) to chatml|chat template is not available or is not supported",
    "the chat template could not be used, so the model is prompted in ChatML",
    "Give a Jinja template with --jinja and --chat-template-file; Ollama's Go templates do not work. If it is the "
    "model's own: {update}.",
)

NO_DRAFTING = model_compatibility(
    r"speculative decoding not supported by this context",
    "the draft model is not used, because the main model has no KV cache or could not decode",
    "Read the lines before this one for an error. If there is none, run this model without a draft model.",
)
"""The server also says this where no draft model was asked for."""

BEFORE_A_LOAD = (
    device(
        r"RPC server version mismatch: ?(\S*)",
        "an RPC server speaks another version of the protocol ({}), so its devices are left out",
        "Run the same build of llama.cpp on both ends.",
    ),
    device(
        r"(?:Failed to connect to|RPC handshake failed for) (\S+:\d+)\s*(?:\\n|\x22|\r|(?m:$))",
        "the RPC server {} was not reached, so its devices are left out",
        "Check that the RPC server runs there, that it listens on that address (-H), and any firewall.",
    ),
    device(
        r"Failed to parse endpoint: ?(\S*)|(RPC transport initialization failed)",
        "an RPC server cannot be used, so its devices are left out: {}",
        "Give each server as HOST:PORT, as in --rpc 192.0.2.1:50052.",
    ),
    output(
        r"(flash attention disabled|unified KV cache with n_seq_max > 1); MSA .*running DENSE attention",
        "the model runs with dense attention, not the sparse attention that it was trained with: {}",
        "Turn flash attention on ({flash_attention}). Sparse attention needs a device that can run flash attention. "
        "With a unified KV cache, use one slot.",
    ),
)
"""These may come before the load that they affect. The last is said only once, in the dry run for fitting."""

OF_A_LOAD = (
    CHATML,
    NO_DRAFTING,
    output(
        r"missing pre-tokenizer type",
        "the GGUF names no pre-tokenizer, so text is cut into other tokens than in training",
        "Get a newer GGUF, or convert the model again. If you know its type, set tokenizer.ggml.pre {override}.",
    ),
    model_compatibility(
        r"failed to initialize speculative decoding context(?:: (.*))?"
        r"|(speculative decode is not supported by multi.*)",
        "the draft model is not used: {}",
        "Use a draft model with the main model's vocabulary, and a --spec-type that fits it.",
    ),
    usage(
        r"Bad metadata override type for key ('\S+', expected \w+)",
        "the override of {} is ignored, because it has another type",
        "Give the value in the type that llama.cpp expects, {override}.",
    ),
    output(
        r"(MoE random routing|synthetic speculative acceptance) (?:is )?enabled",
        "the output is not valid, because of {}",
        "Turn that option off. It is for benchmarks only.",
    ),
    model_compatibility(
        r"(vocab does not have .*)[,.] [Rr]eranking will not work",
        "this model cannot rerank: {}",
        "Use a reranker's GGUF from a current converter, or turn reranking off.",
    ),
)
