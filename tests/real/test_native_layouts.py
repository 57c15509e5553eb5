"""What the preloaded libraries assume of llama.cpp, compiled against the headers of each pin."""

import re
import subprocess

import pytest

from harness.builds.source import ensure_source, tree_for
from harness.recipe import pins, shipped
from harness.schema.recipe import Sdist
from harness.system import cache
from harness.system.progress import SILENT
from tests.support.command import ROOT, need

pytestmark = pytest.mark.real

CONDA_FORGE = "llama.cpp=9222=cpu*"
# Tests reach no git host.
PINS = {
    name: pin
    for name, pin in ((name, pins.read(path)) for name, path in shipped.by_name(shipped.PINS).items())
    if any(isinstance(place, Sdist) for place in pin.from_)
}
STRUCTS = {
    ("tensor", "ggml_tensor"): "type buffer ne nb op op_params flags src view_src view_offs data name",
    ("init_params", "ggml_init_params"): "size=mem_size memory=mem_buffer no_alloc",
    ("gguf_params", "gguf_init_params"): "no_alloc context=ctx",
    ("batch", "llama_batch"): "count=n_tokens tokens=token embeddings=embd positions=pos sequence_counts=n_seq_id "
    "sequences=seq_id has_logits=logits",
}
CONSTANTS = {
    "F32": "GGML_TYPE_F32",
    "F16": "GGML_TYPE_F16",
    "USAGE_WEIGHTS": "GGML_BACKEND_BUFFER_USAGE_WEIGHTS",
    "FLAG_COMPUTE": "GGML_TENSOR_FLAG_COMPUTE",
    "PROCESS_DECODE": "LLAMA_PROCESS_TYPE_DECODE",
}
# The libraries work without these.
OPTIONAL = re.compile(r"gguf_init_from_(buffer|file_ptr)|llama_(decode|process|batch_ext_\w+)|\w+_(COMPUTE|DECODE)")
# A row of a table of functions, or a wrapper.
FUNCTION = re.compile(r"^(?: +[FX]|WRAPPER)\(([\w *]+), ((?:ggml|gguf|llama)_\w+), (\(.*\))\)", re.MULTILINE)

START = """\
#include <type_traits>
#include "llama.h"
#include "gguf.h"
#include "llama_layout.h"

template <class A, class B> constexpr bool alike = sizeof(A) == sizeof(B) && std::is_class_v<A> == std::is_class_v<B> &&
    std::is_pointer_v<A> == std::is_pointer_v<B> && std::is_floating_point_v<A> == std::is_floating_point_v<B>;

// The lower half of a result may be read alone.
template <class R, class... A, class S, class... B> constexpr bool same_call(R (*)(A...), S (*)(B...)) {
    if constexpr (sizeof...(A) != sizeof...(B) || std::is_void_v<R> != std::is_void_v<S>) return false;
    else if constexpr (std::is_void_v<R>) return (alike<A, B> && ...);
    else return (alike<R, S> || (std::is_same_v<R, int> && std::is_same_v<S, int64_t>)) && (alike<A, B> && ...);
}

template <class P> auto limit_in(int) -> decltype(P::n_outputs_max, 0) { return offsetof(P, n_outputs_max) / 4; }
template <class P> int limit_in(long) { return NO_LIMIT; }

int main() {
    static_assert(sizeof(llama_context_params) <= sizeof(context_params));
    llama_context_params defaults = llama_context_default_params();
    context_params words = {};
    memcpy(&words, &defaults, sizeof defaults);
    return place_of_output_limit(words.words) != limit_in<llama_context_params>(0);
}
"""
# conda-forge has only the headers.
WRITTEN_DEFAULTS = """\
llama_context_params llama_context_default_params() {
    llama_context_params result = {};
    result.n_seq_max = 1, result.n_threads = result.n_threads_batch = GGML_DEFAULT_N_THREADS;
    return result;
}
"""


def claims(headers):
    """Yield the name in llama.cpp that each assumption is about, and the assumption in C++."""
    for (ours, theirs), fields in STRUCTS.items():
        yield theirs, f"sizeof({ours}) {'<=' if ours == 'tensor' else '=='} sizeof({theirs})"
        for names in (field.split("=") for field in fields.split()):
            yield theirs, f"offsetof({ours}, {names[0]}) == offsetof({theirs}, {names[-1]})"
            yield theirs, f"alike<decltype({ours}::{names[0]}), decltype({theirs}::{names[-1]})>"
    for ours, theirs in CONSTANTS.items():
        yield theirs, f"int({ours}) == int({theirs})"
    if "GGML_TENSOR_FLAG_COMPUTE" not in headers:
        for flag in set(re.findall(r"GGML_TENSOR_FLAG_\w+", headers)):
            yield flag, f"int({flag}) != int(FLAG_COMPUTE)"
    functions = [each for path in (ROOT / "native").iterdir() for each in FUNCTION.findall(path.read_text())]
    assert len(functions) > 45
    for result, name, parameters in functions:
        if name != "llama_init_from_model":  # its struct has no fixed size
            yield name, f"same_call(({result} (*){parameters})nullptr, (decltype(&{name}))nullptr)"


def mistakes(headers, defaults, folder):
    """Return what the compiler says is wrong, or "". `headers` has the text of each."""
    for name, text in headers.items():
        (folder / name).write_text(text)
    text = re.sub("//.*", "", "".join(headers.values()))
    checked = (claim for name, claim in claims(text) if re.search(rf"\b{name}\b", text) or not OPTIONAL.fullmatch(name))
    (folder / "check.cpp").write_text(START + defaults + "".join(f"\nstatic_assert({each});" for each in checked))
    argv = [need("c++"), "-std=c++17", "-w", f"-I{ROOT / 'native'}", "check.cpp", "-o", "check"]
    if errors := subprocess.run(argv, cwd=folder, capture_output=True, text=True, check=False).stderr:
        return errors
    return "n_outputs_max is elsewhere" if subprocess.run([folder / "check"], check=False).returncode else ""


def read_pin(name):
    """Return the headers, and the function that gives the context's defaults."""
    with cache.using(tree_for(PINS[name].commit)):
        tree = ensure_source(PINS[name], SILENT)
        headers = {
            path.name: path.read_text() for each in ("include", "ggml/include") for path in (tree / each).glob("*.h")
        }
        source = (tree / "src/llama-context.cpp").read_text()
    return headers, re.search(r"^llama_context_params llama_context_default_params\(.*?^}", source, re.M | re.S)[0]


@pytest.mark.parametrize("name", PINS)
def test_a_shipped_pin(name, tmp_path):
    assert mistakes(*read_pin(name), tmp_path) == ""


def test_a_release_between_the_pins(conda_forge, tmp_path):
    include = conda_forge("--no-deps", CONDA_FORGE) / "include"
    assert mistakes({path.name: path.read_text() for path in include.glob("*.h")}, WRITTEN_DEFAULTS, tmp_path) == ""


@pytest.mark.parametrize(
    ("header", "old", "new", "named"),
    [
        ("ggml.h", "FLAG_COMPUTE = 16", "FLAG_COMPUTE = 64", "FLAG_COMPUTE"),
        ("gguf.h", "bool no_alloc;", "bool no_alloc; size_t limit;", "gguf_init_params"),
        ("llama.h", "llama_seq_id seq_id, llama_token id", "llama_token id", "llama_batch_ext_add_token"),
        ("llama.h", r"(uint32_t n_rs_seq;)(.*\s+)(uint32_t n_outputs_max;)", r"\3\2\1", "n_outputs_max"),
    ],
)
def test_a_changed_header_is_noticed(tmp_path, header, old, new, named):
    headers, defaults = read_pin("default")
    assert named in mistakes(headers | {header: re.sub(old, new, headers[header])}, defaults, tmp_path)
