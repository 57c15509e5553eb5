"""Real chat templates against the real llama-server's parser."""

import re
from types import SimpleNamespace

import pytest
from gguf import TokenType

from harness.features.server import template
from harness.features.server.checks.parser import judge_parser
from harness.features.server.checks.template import diff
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
CONTROL = r"<\|message_sep\|>\n\n|<\|role_sep\|>\n|<\|[\w|:]+>|<\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]{4,}\]|</?s>|<\w+_of_turn>|<seed:[be]os>|<SPECIAL_\d+>|\[e~\["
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


def tried(build, text, folder):
    """Return what `server.template` and `server.parser` have to say against a template, and what was parsed."""
    model, recipe = open_unhashed(model_with(folder / "own.gguf", {DEFAULT: text})), load_recipe("cpu")
    try:
        play = play_for(model, recipe)
        play.write(folder / "reciter.gguf")
    except NothingToTryError:
        play = None
    served = folder / "reciter.gguf" if play else model.path
    with (
        llama_server(build, served, folder / "log", "-t", "1", "-c", "32768", "-np", "1") as url,
        connect(url, None, 120, folder / "requests.jsonl") as endpoint,
    ):
        session = SimpleNamespace(
            recipe=recipe, endpoint=endpoint, inputs=ServerInputs(), original=None, model=open_unhashed(served)
        )
        return template._compare(session), Recitals(recitals=tuple(recite(endpoint, play)) if play else ())
