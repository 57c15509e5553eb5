"""Real chat templates against the real llama-server's parser."""

import re
from types import SimpleNamespace

import pytest
from gguf import TokenType

from harness.features.server import template
from harness.features.server.checks.parser import judge_parser
from harness.features.server.checks.template import diff, judge_template
from harness.features.server.parser import NothingToTryError, play_for, recite
from harness.models.gguf_file import open_unhashed
from harness.models.reciter import Vocabulary, write_reciter
from harness.models.template import DEFAULT, TOOL_USE
from harness.programs.endpoint import connect
from harness.recipe.load import load_recipe
from harness.recipe.server_inputs import ServerInputs
from harness.schema.parser import Recitals
from tests.support.servers import llama_server

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu_build", "no_arithmetic")]

# The templates come without their vocabularies, so these are told from their text.
CONTROL = (
    r"<\|message_sep\|>\n\n|<\|role_sep\|>\n|<\|[\w|:]+>|<\w+\|>|<\uff5c[^<>]+\uff5c>"
    r"|\[/?[A-Z_]{4,}\]|</?s>|<\w+_of_turn>|<seed:[be]os>|<SPECIAL_\d+>|\[e~\["
)
ENDS = [
    *("<end_of_sentence>", "<sep>", "</assistant>", "<|content_model_end_sampling|>", "<|END_OF_TURN_TOKEN|>"),
    *("<|eot_id|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<SPECIAL_12>", "<|im_end|>"),
]
USER_DEFINED = r"</?(?:think|tool_call|tool_response)>"


def model_with(path, templates):
    """A model that babbles, with these templates and their markers as special tokens."""
    text = "".join(templates.values())
    eos = next((each for each in ENDS if each in text), "</s>")
    control = ["<s>", eos, *re.findall(CONTROL, text.replace("\\n", "\n"))]
    control += ["<|flush|>"] if "<|calls|>" in text else []  # by which llama.cpp knows Solar's vocabulary
    special = dict.fromkeys(control, int(TokenType.CONTROL))
    special |= dict.fromkeys(re.findall(USER_DEFINED, text), int(TokenType.USER_DEFINED))
    named = {"tokenizer.ggml.bos_token_id": "<s>", "tokenizer.ggml.eos_token_id": eos}
    write_reciter(path, Vocabulary(special, named), list(b"a"), 8192, templates)
    return path


def compare(url, model, folder, *args):
    with connect(url, None, 120, folder / "requests.jsonl") as endpoint:
        recipe, inputs = load_recipe("cpu").with_run(args=args), ServerInputs()
        session = SimpleNamespace(
            recipe=recipe, endpoint=endpoint, inputs=inputs, original=None, model=open_unhashed(model)
        )
        return template.compare_prompts(session)


def tried(build, text, folder, *args):
    """Return the evidence of `server.template` and of `server.parser`, from one server."""
    model, recipe = (
        open_unhashed(model_with(folder / "own.gguf", {DEFAULT: text})),
        load_recipe("cpu").with_run(args=args),
    )
    try:
        play = play_for(model, recipe)
        play.write(folder / "reciter.gguf")
    except NothingToTryError:
        play = None
    served = folder / "reciter.gguf" if play else model.path
    with (
        llama_server(build, served, folder / "log", "-t", "1", "-c", "32768", "-np", "1", *args) as url,
        connect(url, None, 120, folder / "requests.jsonl") as endpoint,
    ):
        return compare(url, served, folder, *args), Recitals(recitals=tuple(recite(endpoint, play)) if play else ())


@pytest.fixture
def pinned(source_tree):
    return lambda name: next(source_tree.glob(f"models/templates/*{name}*.jinja")).read_text()


@pytest.fixture
def parsed(harness, tmp_path):
    """Return the check, from a whole `verify` of a model with these templates."""

    def parsed(templates, *settings):
        model = model_with(tmp_path / "own.gguf", templates)
        result = harness.verify("--model", model, settings=["server={}", "run.threads=1", *settings])
        return result.check("server.parser")

    return parsed


@pytest.mark.parametrize(
    "setting",
    [
        "server.args=[--reasoning-format, none]",
        "run.env.LLAMA_ARG_THINK=deepseek-legacy",
        "server.args=[--api-key, key-of-the-server, --reasoning-budget, 2]",
    ],
)
def test_deliberate_settings_pass(parsed, pinned, setting):
    check = parsed({DEFAULT: pinned("Qwen3-0.6B")}, setting)
    assert check["status"] == "pass"
    assert check["detail"].endswith("a reply, reasoning, a tool call, a tool call after reasoning")


@pytest.mark.parametrize("setting", ["server.args=[--skip-chat-parsing]", "run.env.LLAMA_ARG_SKIP_CHAT_PARSING=1"])
def test_a_server_that_does_not_parse_fails(parsed, pinned, setting):
    check = parsed({DEFAULT: pinned("Qwen2.5")}, setting)
    assert check["status"] == "fail"
    assert "there is no call, and the content is '<tool_call>" in check["detail"]


def test_the_template_of_a_flag_is_the_one_that_is_tried(parsed, pinned, tmp_path):
    # llama.cpp works out the format from calls of its own, so it does not see what this template does to others.
    opening = "{{- '\\n<tool_call>\\n{"
    text = pinned("Qwen2.5").replace(
        opening, "{{- '\\n<call>' if 'day' in tool_call.arguments else '\\n<tool_call>' }}{{- '\\n{"
    )
    (tmp_path / "odd.jinja").write_text(text)
    check = parsed({DEFAULT: pinned("Qwen2.5")}, f"server.args=[--chat-template-file, {tmp_path / 'odd.jinja'}]")
    assert check["status"] == "fail"
    assert "does not parse a tool call" in check["detail"]


def test_a_named_template_serves_the_tools(harness, parsed, pinned, cpu_build, tmp_path):
    templates = {DEFAULT: pinned("Phi-3.5"), TOOL_USE: pinned("Hermes-3")}
    assert parsed(templates)["detail"].endswith("a reply, a tool call")

    def compared(served):
        with llama_server(cpu_build, served, tmp_path / "log", "-t", "1") as url:
            return compare(url, tmp_path / "own.gguf", tmp_path).samples

    right = compared(tmp_path / "own.gguf")
    assert (len(right), diff(right)) == (5, [])
    wrong = compared(model_with(tmp_path / "other.gguf", templates | {TOOL_USE: pinned("Qwen2.5")}))
    assert [each.name for each in wrong if not each.matches()] == ["with a tool, its call and its result"]


def test_no_parser_is_no_pass_and_no_failure(parsed, pinned):
    assert parsed({DEFAULT: pinned("Qwen2.5")}, "server.args=[--no-jinja]")["status"] == "unavailable"


# For each template that does not pass: a part of what goes wrong, and its cause in llama.cpp.
_SHOWN = "the token that ends the turn is among the preserved ones, so it is printed, and the parser does not expect it"
_SPEECH = "a template for speech or music: llama-server does not start with it as the chat template"
CAUSES = {
    "CohereForAI-c4ai-command-r-plus-tool_use": ("early.<|END_OF_TURN_TOKEN|>", _SHOWN),
    "GigaChat3-10B-A1.8B": ("early.<|message_sep|>", _SHOWN),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("early.<\uff5cend", _SHOWN),
    "meetkai-functionary-medium-v3.1": ("early.<|eot_id|>", _SHOWN),
    "Mistral-Small-3.2-24B-Instruct-2506": (
        "the call is",
        "the grammar wants [ARGS] before [CALL_ID], and again after",
    ),
    "upstage-Solar-Open-100B": ("hours.<|end|>assistant", "<|think|> and <|begin|> are not preserved, so never parsed"),
    "llama-cpp-rwkv-world": (
        "hours.</think>",
        "add_generation_prompt is left undefined for false, which this template takes as true: <think> is not seen",
    ),
    "fireworks-ai-llama-3-firefunction-v2": ("'functions' is undefined", "llama.cpp passes `tools`, never `functions`"),
    "google-translategemma-4b-it": (
        "User role must provide",
        "llama.cpp rewrites each message, with its own languages",
    ),
    "MiniMaxAI-MiniMax-Music3-tts": ("MiniMax Music 3 expects", _SPEECH),
    "Zyphra-ZONOS3-Mini-tts": ("tts_norm_sub", _SPEECH),
    "hexgrad-Kokoro-82M-tts": ("tts_dict", _SPEECH),
    "n4ze3m-tiny-voca-tts": ("tts_norm_sub", _SPEECH),
}


@pytest.mark.long
def test_each_pinned_template_passes_or_has_a_cause_in_llama_cpp(cpu_build, source_tree, tmp_path):
    paths, faults, with_calls = sorted(source_tree.glob("models/templates/*.jinja")), {}, 0
    for path in paths:
        try:
            compared, recitals = tried(cpu_build, path.read_text(), tmp_path)
        except ChildProcessError as error:
            faults[path.stem] = str(error)
            continue
        checks = (judge_template(compared.samples, "its").check, judge_parser(recitals).check)
        if against := [each.detail for each in checks if each.status != "pass"]:
            faults[path.stem] = compared.error or against[0]
        with_calls += not against and any(each.meant.calls for each in recitals.recitals)
    assert {name: fault for name, fault in faults.items() if name not in CAUSES or CAUSES[name][0] not in fault} == {}
    assert faults.keys() == CAUSES.keys()
    print(f"Of {len(paths)} templates, {len(paths) - len(faults)} pass, {with_calls} with a tool call.")
    assert with_calls > len(paths) / 2
