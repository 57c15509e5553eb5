"""Why a model, a projector, a draft model or an adapter did not load."""

from harness.parsers.failure_rule import Rule

_NEWER = "{update}, or use a model that was converted for this version."
_AGAIN = "Download or copy the model again, and compare its hash with the publisher's."
_OWN_PROJECTOR = "Use the mmproj file that was converted with this very model, or {no_projector}."

PROJECTOR = (
    Rule(
        "model-compatibility",
        r"unknown projector type: *(\w\S*)|(?:unknown|unexpected) (?:vision|audio) projector type (\w+)"
        r"|unsupported (minicpmv version: \d+)",
        "this build does not know the projector type {}",
        "The build is older than the projector. {update}, or run without the mmproj file.",
    ),
    Rule(
        "model-compatibility",
        r"unknown projector type:|Key not found: (?:clip|general)\.",
        "the projector is in an old format, and lacks a key that llama.cpp now needs",
        "Get a newer mmproj file, or convert one with `convert_hf_to_gguf.py --mmproj`. A newer build does not help.",
    ),
    Rule(
        "model-compatibility",
        r"mismatch between text model (\(n_embd = \d+\) and .*mmproj \(n_embd = \d+\))"
        r"|mmproj (embedding size \d+ does not match the text model.*)|(embedding dim of the multimodal projector.*)",
        "the projector was made for another model: {}",
        _OWN_PROJECTOR,
    ),
    Rule(
        "model-file",
        r"unable to find tensor (\S+)",
        "the projector file lacks the tensor {}, so it is empty or incomplete",
        "Get a whole mmproj file, or {no_projector}.",
    ),
    Rule(
        "model-file",
        r"failed to load (?:CLIP|mmproj) model from (.+)\. Does this file exist"
        r"|(?:Failed to load mtmd context from|Clip model path does not exist): (.+)",
        "the projector {} cannot be opened",
        "Check its path, and that the file is a whole GGUF.",
    ),
    Rule(
        "model-compatibility",
        r"CLIP cannot be used as main model|unknown model architecture: 'clip'",
        "a projector was given as the model",
        "Give the text model with -m, and this file with --mmproj.",
    ),
)

ADAPTERS = (
    Rule(
        "model-compatibility",
        r"(model arch and LoRA arch mismatch|LoRA tensor '\S+' does not exist in base model|maybe wrong base model"
        r"|control vector n_embd does not match model|direction tensor .*(?:exceeds the model|does not match).*"
        r"|control vectors in .* does not match.*)",
        "the adapter or control vector was made for another model: {}",
        "Use the base model that it was trained on.",
    ),
    Rule(
        "model-file",
        r"(expect (?:general|adapter)\.type to be.*|lora_a tensor is not transposed|LoRA tensor (?:pair for )?'.*"
        r"|invalid\S* .*direction tensor.*|no direction tensors found.*|no valid control vector files)",
        "the file is not an adapter or control vector that llama.cpp can use: {}",
        "Convert a PEFT adapter with convert_lora_to_gguf.py, and make a control vector with llama-cvector-generator.",
    ),
    Rule(
        "model-compatibility",
        r"(draft model vocab type must match.*|draft model is not eagle3.*|requires the NextN block.*"
        r"|model doesn't contain MTP layers|draft model '.*' is not compatible with the target.*)",
        "the draft model does not fit the main model: {}",
        "Use a draft model of the same family, with the same vocabulary. MTP needs a GGUF that has its MTP layers.",
        unless="translated",
    ),
)

MODEL = (
    Rule("model-file", r"failed to load GGUF split from (.+)", "the shard {} is missing", "Put all shards together."),
    Rule(
        "model-file",
        r"must be loaded with the first split",
        "a later shard of a split model was given",
        "Give the file whose name has -00001-of-, and keep the other shards beside it.",
    ),
    Rule(
        "model-file",
        r"(invalid split (?:file|count).*|incomplete model: .*|corrupted model: .*|.* in GGUF split .*)",
        "the shards of a split model do not belong together: {}",
        "Keep the shards' original names, and download them all from one revision. Do not join them with cat.",
    ),
    Rule(
        "model-file",
        r"invalid magic characters:? '(?:vers)",
        "the model file is a Git LFS pointer",
        "Fetch the real file with `git lfs pull`, or download it.",
    ),
    Rule(
        "model-file",
        r"invalid magic characters:? '(?:tjgg|lmgg|fmgg)",
        "the model file is in the GGML format that llama.cpp dropped in 2023",
        "Download the model as a GGUF.",
    ),
    Rule(
        "model-file",
        r"invalid magic|unknown \(magic, version\)",
        "the model file is not a GGUF",
        "Safetensors must be converted first, and a web page means that the link was wrong. Otherwise download it "
        "again.",
        unless="session file|state file",
    ),
    Rule(
        "model-file",
        r"failed to open GGUF file '(.+)'|failed to open '?(.+?)'?: '?(?:No such file|Permission denied)"
        r"|Model path does not exist: (.+)",
        "the model file {} cannot be opened",
        "Check the path and its permissions, and in a container the mount.",
    ),
    Rule(
        "model-compatibility",
        r"(?:unknown|unsupported) model architecture: '?([^'\s]+)",
        "this llama.cpp does not know the architecture {}",
        _NEWER,
    ),
    Rule("model-compatibility", r"not supported by your version of Ollama", "the model is too new for Ollama", _NEWER),
    Rule(
        "model-compatibility",
        r"unknown (?:pre-)?tokenizer(?: type)?: '?([^'\s]+)",
        "this llama.cpp does not know the tokenizer {}",
        _NEWER,
    ),
    Rule(
        "model-compatibility",
        r"(TYPE_\w+ REMOVED|GGUFv1 is no longer supported|of type \d+ .*not a multiple of block size \(0\))",
        "the model is in a format that llama.cpp has dropped: {}",
        "Get a newer GGUF of the model. In place of Q4_0_4_4 and its like, use Q4_0.",
    ),
    Rule(
        "model-compatibility",
        r"(has invalid ggml type \d+|only supports up to version \d+)",
        "this llama.cpp cannot read the model's format: {}",
        "{update}. A type that no version knows is from a fork, and needs that fork or another quantization.",
    ),
    Rule(
        "model-compatibility",
        r"(tensor name \d+ is too long: \d+|has invalid number of dimensions: \d+)",
        "the GGUF was made for another program, such as an image generator: {}",
        "Run it with the program that it was made for. llama.cpp loads only language models and their projectors.",
    ),
    Rule(
        "model-file",
        r"(tensor '\S+' of type \d+ \(\w+\) has \d+ elements per row, not a multiple of block size \([1-9]\d*\))",
        "the GGUF was quantized wrongly: {}",
        "Quantize the 16-bit model again with llama-quantize, which chooses another type for such a tensor.",
    ),
    Rule(
        "model-compatibility",
        r"mismatch between the host and model endianness",
        "the model has another byte order than this host",
        "Get a GGUF for this byte order, or convert it with gguf_convert_endian.py.",
    ),
    Rule(
        "model-compatibility",
        r"common_chat_templates_init: error: (.+)|chat template parsing error: (.+)",
        "this llama.cpp cannot read the chat template: {}",
        "{update}, or give another template with --chat-template-file. For a well-known one, --no-jinja may work.",
    ),
    Rule(
        "model-compatibility",
        r"(this custom template is not supported.*|failed to apply chat template.*)",
        "the chat template is not one of those that are built into llama.cpp: {}",
        "Use --jinja, and not --no-jinja. If that is on: {update}.",
    ),
    Rule(
        "model-file",
        r"data is not within the file bounds|failed to read (?:magic|header|key-value pairs|tensor info|tensor data)"
        r"|unexpectedly reached end of file|has invalid data|tensors with invalid data|tensor '\S+' is duplicated"
        r"|tensor '\S+' has offset \d+, expected|bad GGUF version|failed to seek to beginning of data"
        r"|encountered (?:length_error|bad_alloc error) while reading|has invalid GGUF type",
        "the model file is truncated or damaged",
        _AGAIN,
    ),
    Rule(
        "model-file",
        r"error loading model: (read error: .*)",
        "the model file cannot be read: {}",
        "Check the disk or the network share, and copy the model to a local disk.",
    ),
    Rule(
        "model-file",
        r"(cannot find tokenizer (?:merges|vocab)) in model file",
        "the model's tokenizer is incomplete: {}",
        "Convert the model again with a current converter, from a folder that has its tokenizer files.",
    ),
    Rule(
        "model-compatibility",
        r"(?:error loading model.*|done_getting_tensors: )(missing tensor '[^']*'|wrong number of tensors.*"
        r"|too many tensors created.*"
        r"|tensor '[^']*' (?:has wrong shape|not found)|key not found in model.*|key \S+ has wrong .*"
        r"|invalid n_rot.*|prism\.hadamard.*|model (?:hyperparameters|vocabulary): .*)",
        "the model is not what this llama.cpp expects: {}",
        "The file and the program are from different versions. {update}. If that does not help, the GGUF is old or "
        "was made for another program, such as Ollama: get one from llama.cpp's current converter.",
    ),
)
