"""The probe in a small library that stands in for llama.cpp of several eras."""

import pytest

from harness.features.arithmetic.probe import why_unusable
from tests.support.preloaded import SMALL_LOGITS, SMALL_REQUEST, build_small_llama, run_with_probe

TODAY = "0,0,1,"


def probed(folder, more, *macros):
    """Return the words of the context's parameters that were changed, whether the program ran on, and the logits."""
    done, computed = run_with_probe([build_small_llama(folder, more, macros)], folder, SMALL_REQUEST)
    assert (done.returncode, done.stderr) == (0, b"")
    words, *rest = done.stdout.splitlines()
    changed = {index: int(word) for index, word in enumerate(words.split()) if int(word) != 100 + index}
    return changed, rest == [b"ended by itself"], computed and computed.logits.tolist()


@pytest.mark.parametrize(("more", "changed"), [("", {}), ("0,", {}), ("0,0,", {5: 0}), (TODAY, {5: 0})])
def test_only_the_limit_on_outputs_is_changed(tmp_path, more, changed):
    assert (probed(tmp_path, more, "DECODE"), why_unusable(tmp_path)) == ((changed, False, SMALL_LOGITS), "")


@pytest.mark.parametrize("macros", [["PROCESS"], ["DECODE", "PROCESS"], ["DECODE", "PROCESS", "HALF"]], ids="+".join)
def test_either_function_decodes_the_batches(tmp_path, macros):
    assert (probed(tmp_path, TODAY, *macros), why_unusable(tmp_path)) == (({5: 0}, False, SMALL_LOGITS), "")


@pytest.mark.parametrize(
    ("more", "macros", "why"),
    [
        ("0,0,0,1,", ["DECODE"], "llama_context_params has an unknown layout"),
        (TODAY, [], "neither llama_decode nor llama_process"),
        (TODAY, ["PROCESS", "HALF"], "neither llama_decode nor llama_process with its batch functions"),
        (TODAY, ["DECODE", "NO_CALLBACK"], "lacks ggml_backend_sched_set_eval_callback"),
    ],
)
def test_an_unusable_library_is_reported_and_runs_unchanged(tmp_path, more, macros, why):
    assert probed(tmp_path, more, *macros) == ({}, True, None)
    assert why in why_unusable(tmp_path)
