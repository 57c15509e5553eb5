"""Why -hf, a URL or a Docker registry gave no model."""

from harness.parsers.failure_rule import Rule

_BY_HAND = "Or download the GGUF yourself, and pass it with -m."
_STATUS = r"(?:GET failed \(|status(?: code)?: |HTTP code: |response code: )"

DOWNLOADS = (
    Rule(
        "build-environment",
        r"HTTPS is not supported|HTTPS requested but|built without libcurl|scheme is not supported",
        "this build has no TLS, so it cannot download",
        "Install OpenSSL's headers and build again with -DLLAMA_OPENSSL=ON (-DLLAMA_CURL=ON in older commits). "
        + _BY_HAND,
    ),
    Rule(
        "model-file",
        rf"{_STATUS}(40[13])\b|(model is private or does not exist)",
        "the download was refused: {}",
        "Check the repository's name. A private or gated one needs HF_TOKEN, and its terms accepted on the hub.",
    ),
    Rule(
        "model-file",
        rf"{_STATUS}404\b|failed to resolve commit for",
        "the hub does not have that repository or file",
        "Check the repository's name, and HF_ENDPOINT or MODEL_ENDPOINT: a mirror may lack the API that -hf calls. "
        + _BY_HAND,
    ),
    Rule(
        "model-file",
        r"(no GGUF files found in repository.*|file '.*' not found in repository|model does not have ggufFile"
        r"|No GGUF layer found.*|invalid HF repo format.*)",
        "the repository has no such GGUF: {}",
        "Give USER/MODEL:QUANT of a repository with GGUF files. Safetensors must be converted first.",
    ),
    Rule(
        "model-file",
        r"not available in cache \(offline mode\): (.*)",
        "{} is not in the cache, and downloads are off",
        "Run once without --offline. " + _BY_HAND,
    ),
    Rule(
        "runtime-environment",
        r"(failed to create cache directory.*|error (?:opening local file for writing|writing to file|closing file).*"
        r"|unable to (?:rename|delete) file.*|Failed to (?:find \S+|determine HF cache) directory"
        r"|failed to (?:copy file to snapshots|lock cache|write file).*)",
        "the download cannot be stored: {}",
        "Check free space and permissions, or set LLAMA_CACHE to another folder.",
    ),
    Rule(
        "runtime-environment",
        r"(HTTPLIB failed.*|cannot make GET request.*|SSL (?:server verification|connection) failed"
        r"|curl_easy_perform\(\) failed.*|error: too many redirects)",
        "the hub cannot be reached: {}",
        "Check the network, the proxy variables and the system's CA certificates. " + _BY_HAND,
    ),
    Rule(
        "model-file",
        r"([Dd]ownload (?:'.*' )?failed.*|[Ff]ailed to (?:download|resolve|fetch) (?:Docker )?[Mm]odel.*"
        r"|Failed to get Docker .*)",
        "the model was not downloaded: {}",
        "Run again, since a download resumes. " + _BY_HAND,
    ),
    Rule(
        "model-file",
        r"exactly one out metadata, path_model, and file must be defined",
        "llama.cpp was given no model file",
        "If you used -hf, the download found nothing: check the repository and the quantization's name. " + _BY_HAND,
    ),
)
