"""llama.cpp with planted changes, of the kinds that an upgrade brings.

One patch puts them all into one build, and the variable PLANTED_CHANGE turns one on. Both sides of a comparison are
given the variable, so that they do not differ on purpose, and only the patched one reads it.
"""

from typing import NamedTuple

from tests.support.planting import write_edits

VARIABLE = "PLANTED_CHANGE"
_SWITCH = f"""#include <cstdlib>
#include <cstring>
#include <unistd.h>
#define PLANTED(name) (!strcmp(getenv("{VARIABLE}") ?: "", name))
"""
_ARG, _COMMON, _CONTEXT = "common/arg.cpp", "common/common.cpp", "src/llama-context.cpp"
_ROUTES, _REQUESTS, _ANSWERS = (f"tools/server/server{each}.cpp" for each in ("", "-common", "-task"))
_DEFAULTS, _CHAT = "params.use_color = tty_can_use_colors();", "tool_choice param requires --jinja flag"
_CHAT_ANSWER, _RENDER = "::to_json_oaicompat_chat() {", "inputs.tools                  ="


class Edit(NamedTuple):
    name: str
    file: str
    after: str
    """The first `old` after this text is changed."""
    old: str
    new: str
    """`{}` stands for the old text, and `@` for whether the change is on."""


def _default(name, statement):
    return Edit(name, _ARG, "", _DEFAULTS, f"if (@) {statement}; {{}}")


# fmt: off
EDITS = (
    Edit("flag-renamed", _ARG, "", '{"--cache-reuse"}', '{@ ? "--cache-reuse-min" : "--cache-reuse"}'),
    Edit("flag-retired", _ARG, '{"--keep"}', "params.n_keep = value;",
         'if (@) { LOG_WRN("DEPRECATED: --keep has no effect, send n_keep with the request\\n"); return; } {}'),
    Edit("flag-disconnected", _ARG, '{"--top-k"}', "params.sampling.top_k = value;", "if (!@) {}"),
    Edit("variable-renamed", _ARG, "", '"LLAMA_ARG_THREADS_HTTP"', '@ ? "LLAMA_ARG_HTTP_THREADS" : {}'),
    _default("port", "params.port = 8000"),
    _default("temperature", "params.sampling.temp = 1.0f"),
    _default("reasoning-format", "params.reasoning_format = COMMON_REASONING_FORMAT_NONE"),
    _default("no-jinja", "params.use_jinja = false"),
    _default("small-context", "params.n_ctx = 1024"),
    _default("q4-cache", "params.cache_type_k = GGML_TYPE_Q4_0"),
    _default("last-token-pooling", "params.pooling_type = LLAMA_POOLING_TYPE_LAST"),
    Edit("field-lost", _ANSWERS, _CHAT_ANSWER, "// extra fields", 'if (@) res.erase("system_fingerprint"); {}'),
    Edit("field-retyped", _ANSWERS, _CHAT_ANSWER, "// extra fields", 'if (@) res["created"] = std::to_string(t); {}'),
    Edit("route-moved", _ROUTES, "", '"/v1/messages",', '@ ? "/anthropic/v1/messages" : {}'),
    Edit("schema-required", _REQUESTS, _CHAT, 'if (response_type == "json_object") {',
         '{} if (@ && !response_format.contains("schema")) throw std::invalid_argument("json_object needs a schema");'),
    Edit("line-ends", _COMMON, "// upper limit for the number of tokens", "int n_tokens",
         'if (@ && text.find("\\r\\n") != std::string::npos) { std::string unix_text = text; '
         'string_replace_all(unix_text, "\\r\\n", "\\n"); '
         "return common_tokenize(vocab, unix_text, add_special, parse_special); } {}"),
    Edit("messages-trimmed", _REQUESTS, _CHAT, _RENDER,
         "if (@) for (auto & each : inputs.messages) each.content = string_strip(each.content); {}"),
    Edit("system-message", _REQUESTS, _CHAT, _RENDER,
         'if (@ && !inputs.messages.empty() && inputs.messages[0].role != "system") { common_chat_msg first; '
         'first.role = "system"; first.content = "Be helpful."; '
         "inputs.messages.insert(inputs.messages.begin(), first); } {}"),
    Edit("rope-base", _CONTEXT, "", "hparams.rope_freq_base_train  :", "@ ? 10000.0f : {}"),
    Edit("not-normalized", _COMMON, "void common_embd_normalize", "switch (embd_norm)", "switch (@ ? -1 : embd_norm)"),
    Edit("rerank-sigmoid", _ANSWERS, "server_task_result_rerank::to_json", "score},",
         "@ ? 1.0f / (1.0f + expf(-score)) : {}"),
    Edit("stop-at-newline", _REQUESTS, _CHAT, "auto json_schema =", 'if (@) llama_params["stop"].push_back("\\n"); {}'),
    Edit("chat-penalty", _REQUESTS, _CHAT, "auto json_schema =", 'if (@) llama_params["repeat_penalty"] = 2.0; {}'),
    Edit("cache-up-front", _ROUTES, "initializing ...", "llama_backend_init();",
         "static std::vector<char> prompt_cache(@ ? 256 << 20 : 0, 1); {}"),
    Edit("one-layer-less", _COMMON, "", "mparams.main_gpu        =",
         "if (@ && mparams.n_gpu_layers < 0) mparams.n_gpu_layers = 2; {}"),
    Edit("polling", _CONTEXT, "int32_t llama_decode(", "const int ret", "if (@) usleep(2000); {}"),
    Edit("polling", _CONTEXT, "int32_t llama_process(", "switch (type)", "if (@) usleep(2000); {}"),
)
# fmt: on


def write_patch(tree, path):
    edits = [
        (edit.file, edit.after, edit.old, edit.new.replace("{}", edit.old).replace("@", f'PLANTED("{edit.name}")'))
        for edit in EDITS
    ]
    return write_edits(tree, path, _SWITCH, edits)
