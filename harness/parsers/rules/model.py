"""Why a model, a projector, a draft model or an adapter was not downloaded, or did not load."""

from harness.parsers.failure_rule import build_environment, model_compatibility, model_file, runtime_environment

_NEWER = "{update}, or use a model that was converted for this version."
_AGAIN = "Download or copy the model again, and compare its hash with the publisher's."
_OWN_PROJECTOR = "Use the mmproj file that was converted with this very model, or {no_projector}."
_BY_HAND = "Or download the GGUF yourself, and pass it with -m."
_STATUS = r"(?:GET failed \(|status(?: code)?: |HTTP code: |response code: )"

PROJECTOR = (
    model_compatibility(
        r"unknown projector type: *(\w\S*)|(?:unknown|unexpected) (?:vision|audio) projector type (\w+)"
        r"|unsupported (minicpmv version: \d+)",
        "this build does not know the projector type {}",
        "The build is older than the projector. {update}, or run without the mmproj file.",
    ),
    model_compatibility(
        r"unknown projector type:|Key not found: (?:clip|general)\.",
        "the projector is in an old format, and lacks a key that llama.cpp now needs",
        "Get a newer mmproj file, or convert one with `convert_hf_to_gguf.py --mmproj`. A newer build does not help.",
    ),
    model_compatibility(
        r"mismatch between text model (\(n_embd = \d+\) and .*mmproj \(n_embd = \d+\))"
        r"|mmproj (embedding size \d+ does not match the text model.*)|(embedding dim of the multimodal projector.*)",
        "the projector was made for another model: {}",
        _OWN_PROJECTOR,
    ),
    model_file(
        r"unable to find tensor (\S+)",
        "the projector file lacks the tensor {}, so it is empty or incomplete",
        "Get a whole mmproj file, or {no_projector}.",
    ),
    model_file(
        r"failed to load (?:CLIP|mmproj) model from (.+)\. Does this file exist"
        r"|(?:Failed to load mtmd context from|Clip model path does not exist): (.+)",
        "the projector {} cannot be opened",
        "Check its path, and that the file is a whole GGUF.",
    ),
    model_compatibility(
        r"CLIP cannot be used as main model|unknown model architecture: 'clip'",
        "a projector was given as the model",
        "Give the text model with -m, and this file with --mmproj.",
    ),
)

ADAPTERS = (
    model_compatibility(
        r"(model arch and LoRA arch mismatch|LoRA tensor '\S+' does not exist in base model|maybe wrong base model"
        r"|control vector n_embd does not match model|direction tensor .*(?:exceeds the model|does not match).*"
        r"|control vectors in .* does not match.*)",
        "the adapter or control vector was made for another model: {}",
        "Use the base model that it was trained on.",
    ),
    model_file(
        r"(expect (?:general|adapter)\.type to be.*|lora_a tensor is not transposed|LoRA tensor (?:pair for )?'.*"
        r"|invalid\S* .*direction tensor.*|no direction tensors found.*|no valid control vector files)",
        "the file is not an adapter or control vector that llama.cpp can use: {}",
        "Convert a PEFT adapter with convert_lora_to_gguf.py, and make a control vector with llama-cvector-generator.",
    ),
    model_compatibility(
        r"(draft model vocab type must match.*|draft model is not eagle3.*|requires the NextN block.*"
        r"|model doesn't contain MTP layers|draft model '.*' is not compatible with the target.*)",
        "the draft model does not fit the main model: {}",
        "Use a draft model of the same family, with the same vocabulary. MTP needs a GGUF that has its MTP layers.",
        unless="translated",
    ),
)

MODEL = (
    model_file(r"failed to load GGUF split from (.+)", "the shard {} is missing", "Put all shards together."),
    model_file(
        r"must be loaded with the first split",
        "a later shard of a split model was given",
        "Give the file whose name has -00001-of-, and keep the other shards beside it.",
    ),
    model_file(
        r"(invalid split (?:file|count).*|incomplete model: .*|corrupted model: .*|.* in GGUF split .*)",
        "the shards of a split model do not belong together: {}",
        "Keep the shards' original names, and download them all from one revision. Do not join them with cat.",
    ),
    model_file(
        r"invalid magic characters:? '(?:vers)",
        "the model file is a Git LFS pointer",
        "Fetch the real file with `git lfs pull`, or download it.",
    ),
    model_file(
        r"invalid magic characters:? '(?:tjgg|lmgg|fmgg)",
        "the model file is in the GGML format that llama.cpp dropped in 2023",
        "Download the model as a GGUF.",
    ),
    model_file(
        r"invalid magic|unknown \(magic, version\)",
        "the model file is not a GGUF",
        "Safetensors must be converted first, and a web page means that the link was wrong. Otherwise download it "
        "again.",
        unless="session file|state file",
    ),
    model_file(
        r"failed to open GGUF file '(.+)'|failed to open '?(.+?)'?: '?(?:No such file|Permission denied)"
        r"|Model path does not exist: (.+)",
        "the model file {} cannot be opened",
        "Check the path and its permissions, and in a container the mount.",
    ),
    model_compatibility(
        r"(?:unknown|unsupported) model architecture: '?([^'\s]+)",
        "this llama.cpp does not know the architecture {}",
        _NEWER,
    ),
    model_compatibility(r"not supported by your version of Ollama", "the model is too new for Ollama", _NEWER),
    model_compatibility(
        r"unknown (?:pre-)?tokenizer(?: type)?: '?([^'\s]+)",
        "this llama.cpp does not know the tokenizer {}",
        _NEWER,
    ),
    model_compatibility(
        r"(TYPE_\w+ REMOVED|GGUFv1 is no longer supported|of type \d+ .*not a multiple of block size \(0\))",
        "the model is in a format that llama.cpp has dropped: {}",
        "Get a newer GGUF of the model. In place of Q4_0_4_4 and its like, use Q4_0.",
    ),
    model_compatibility(
        r"(has invalid ggml type \d+|only supports up to version \d+)",
        "this llama.cpp cannot read the model's format: {}",
        "{update}. A type that no version knows is from a fork, and needs that fork or another quantization.",
    ),
    model_compatibility(
        r"(tensor name \d+ is too long: \d+|has invalid number of dimensions: \d+)",
        "the GGUF was made for another program, such as an image generator: {}",
        "Run it with the program that it was made for. llama.cpp loads only language models and their projectors.",
    ),
    model_file(
        r"(tensor '\S+' of type \d+ \(\w+\) has \d+ elements per row, not a multiple of block size \([1-9]\d*\))",
        "the GGUF was quantized wrongly: {}",
        "Quantize the 16-bit model again with llama-quantize, which chooses another type for such a tensor.",
    ),
    model_compatibility(
        r"mismatch between the host and model endianness",
        "the model has another byte order than this host",
        "Get a GGUF for this byte order, or convert it with gguf_convert_endian.py.",
    ),
    model_compatibility(
        r"common_chat_templates_init: error: (.+)|chat template parsing error: (.+)",
        "this llama.cpp cannot read the chat template: {}",
        "{update}, or give another template with --chat-template-file. For a well-known one, --no-jinja may work.",
    ),
    model_compatibility(
        r"(this custom template is not supported.*|failed to apply chat template.*)",
        "the chat template is not one of those that are built into llama.cpp: {}",
        "Use --jinja, and not --no-jinja. If that is on: {update}.",
    ),
    model_file(
        r"data is not within the file bounds|failed to read (?:magic|header|key-value pairs|tensor info|tensor data)"
        r"|unexpectedly reached end of file|has invalid data|tensors with invalid data|tensor '\S+' is duplicated"
        r"|tensor '\S+' has offset \d+, expected|bad GGUF version|failed to seek to beginning of data"
        r"|encountered (?:length_error|bad_alloc error) while reading|has invalid GGUF type",
        "the model file is truncated or damaged",
        _AGAIN,
    ),
    model_file(
        r"error loading model: (read error: .*)",
        "the model file cannot be read: {}",
        "Check the disk or the network share, and copy the model to a local disk.",
    ),
    model_file(
        r"(cannot find tokenizer (?:merges|vocab)) in model file",
        "the model's tokenizer is incomplete: {}",
        "Convert the model again with a current converter, from a folder that has its tokenizer files.",
    ),
    model_compatibility(
        r"(?:error loading model.*|done_getting_tensors: )(missing tensor '[^']*'|wrong number of tensors.*"
        r"|too many tensors created.*"
        r"|tensor '[^']*' (?:has wrong shape|not found)|key not found in model.*|key \S+ has wrong .*"
        r"|invalid n_rot.*|prism\.hadamard.*|model (?:hyperparameters|vocabulary): .*)",
        "the model is not what this llama.cpp expects: {}",
        "The file and the program are from different versions. {update}. If that does not help, the GGUF is old or "
        "was made for another program, such as Ollama: get one from llama.cpp's current converter.",
    ),
)


DOWNLOADS = (
    build_environment(
        r"HTTPS is not supported|HTTPS requested but|built without libcurl|scheme is not supported",
        "this build has no TLS, so it cannot download",
        "Install OpenSSL's headers and build again with -DLLAMA_OPENSSL=ON (-DLLAMA_CURL=ON in older commits). "
        + _BY_HAND,
    ),
    model_file(
        rf"{_STATUS}(40[13])\b|(model is private or does not exist)",
        "the download was refused: {}",
        "Check the repository's name. A private or gated one needs HF_TOKEN, and its terms accepted on the hub.",
    ),
    model_file(
        rf"{_STATUS}404\b|failed to resolve commit for",
        "the hub does not have that repository or file",
        "Check the repository's name, and HF_ENDPOINT or MODEL_ENDPOINT: a mirror may lack the API that -hf calls. "
        + _BY_HAND,
    ),
    model_file(
        r"(no GGUF files found in repository.*|file '.*' not found in repository|model does not have ggufFile"
        r"|No GGUF layer found.*|invalid HF repo format.*)",
        "the repository has no such GGUF: {}",
        "Give USER/MODEL:QUANT of a repository with GGUF files. Safetensors must be converted first.",
    ),
    model_file(
        r"not available in cache \(offline mode\): (.*)",
        "{} is not in the cache, and downloads are off",
        "Run once without --offline. " + _BY_HAND,
    ),
    runtime_environment(
        r"(failed to create cache directory.*|error (?:opening local file for writing|writing to file|closing file).*"
        r"|unable to (?:rename|delete) file.*|Failed to (?:find \S+|determine HF cache) directory"
        r"|failed to (?:copy file to snapshots|lock cache|write file).*)",
        "the download cannot be stored: {}",
        "Check free space and permissions, or set LLAMA_CACHE to another folder.",
    ),
    runtime_environment(
        r"(HTTPLIB failed.*|cannot make GET request.*|SSL (?:server verification|connection) failed"
        r"|curl_easy_perform\(\) failed.*|error: too many redirects)",
        "the hub cannot be reached: {}",
        "Check the network, the proxy variables and the system's CA certificates. " + _BY_HAND,
    ),
    model_file(
        r"([Dd]ownload (?:'.*' )?failed.*|[Ff]ailed to (?:download|resolve|fetch) (?:Docker )?[Mm]odel.*"
        r"|Failed to get Docker .*)",
        "the model was not downloaded: {}",
        "Run again, since a download resumes. " + _BY_HAND,
    ),
    model_file(
        r"exactly one out metadata, path_model, and file must be defined",
        "llama.cpp was given no model file",
        "If you used -hf, the download found nothing: check the repository and the quantization's name. " + _BY_HAND,
    ),
)
"""Why -hf, a URL or a Docker registry gave no model."""
