from pathlib import Path

import pytest

from harness import HarnessError, load_recipe
from harness.features.run.checks.canary import canary_recipe
from harness.programs import terminal
from harness.programs.command_lines import cli_arguments
from harness.programs.flags import Flags
from tests.support.command import FIXTURES


def arguments(build, *overrides):
    flags = Flags.parse("llama-cli", (FIXTURES / f"help/{build}.txt").read_text())
    return " ".join(cli_arguments(load_recipe("vulkan", overrides=overrides), Path("m.gguf"), flags, Path("out")))


def test_flags_follow_the_binarys_help():
    today, old = arguments("f5e6915"), arguments("b5649")
    assert today.startswith("--log-jsonl --log-colors off -lv 5 ")
    assert "--fit off -ngl all" in today
    assert "-ngl 999" in old
    assert "--no-display-prompt" in old
    assert not any(flag in old for flag in ("--fit", "--log-jsonl", "--log-colors", "--output-file"))


def test_fitting_is_on_request_and_never_dropped():
    assert "--fit on" in arguments("f5e6915", "run.gpu_layers=auto")
    with pytest.raises(HarnessError, match="no --fit"):
        arguments("b5649", "run.gpu_layers=auto")


def test_the_reply_is_apart_from_the_prompt():
    prompt = "Say READY\n> now"
    screen = (
        "banner\r\n> Say READY\r\n> now\r\n\r\n|\b \b{}\r\n\r\n[ Prompt: 1.0 t/s | Generation: 2.0 t/s ]\r\n\r\n> /exit"
    )
    assert terminal.from_chat_screen(screen.format("no\r\n> quote"), prompt).text == "no\n> quote"
    assert terminal.from_chat_screen(screen.format(""), prompt).text == ""
    assert terminal.from_transcript(f"User:\n{prompt}\n\n", prompt).text == ""


def test_thinking_is_not_the_reply():
    transcript = "User:\nx\n\nAssistant:\n[Start thinking]\n\nThey want READY{}\n\n"
    assert terminal.from_transcript(transcript.format(""), "x") == terminal.Reply("", "They want READY")
    assert terminal.from_transcript(transcript.format("[End thinking]\n\nNo"), "x") == terminal.Reply(
        "No", "They want READY"
    )


def test_the_canary_shares_the_devices_and_nothing_that_suits_one_model():
    overrides = ["run.args=[--lora, /a.gguf, -dev, Vulkan1, --cpu-moe]", "run.gpu_layers=9", "expect.offload=partial"]
    own = canary_recipe(load_recipe("vulkan", model="m.gguf", overrides=overrides))
    assert (own.run.args, own.run.gpu_layers, own.expect.offload) == (("-dev", "Vulkan1"), "all", "full")
