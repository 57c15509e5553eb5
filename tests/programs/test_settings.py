from dataclasses import replace
from pathlib import Path

import pytest

from harness import HarnessError, load_recipe
from harness.programs.command_lines import cli_arguments, serving_arguments
from harness.programs.flags import Flags, flags_to_settings, setting_arguments, warn_about_overridden_settings
from harness.programs.ineffective import Limits, warn_about_ineffective_settings, without_a_server
from harness.programs.llama_bench import applied, bench_arguments, left_out
from harness.schema.settings import SETTINGS, RunSettings
from harness.schema.speed import SpeedTest
from tests.support.command import FIXTURES
from tests.support.logs import explained

CLI, OLD, BENCH = (
    Flags.parse(program, (FIXTURES / f"help/{name}.txt").read_text())
    for program, name in (("llama-cli", "f5e6915"), ("llama-cli", "b5649"), ("llama-bench", "f5e6915-bench"))
)


@pytest.mark.parametrize(
    ("settings", "today", "old"),
    [
        ({"flash_attention": "ON"}, "--flash-attn on", "--flash-attn"),
        ({"flash_attention": "false"}, "--flash-attn off", ""),
        ({"mmap": "no"}, "--load-mode none", "--no-mmap"),
        ({"mlock": "yes"}, "--load-mode mmap+mlock", "--mlock"),
        ({"mlock": "yes", "mmap": "no"}, "--load-mode mlock", "--no-mmap --mlock"),
        ({"priority": "2", "cpu_strict": "true"}, "--cpu-strict 1 --prio 2", "--cpu-strict 1 --prio 2"),
        ({"cpu_moe": "all"}, "--n-cpu-moe 999", None),
        ({"flash_attention": "auto"}, "--flash-attn auto", None),
    ],
)
def test_a_setting_gets_the_binarys_spelling_or_an_error(settings, today, old):
    run = RunSettings().changed(settings)
    assert " ".join(setting_arguments(run, CLI)) == today
    if old is None:
        with pytest.raises(HarnessError):
            list(setting_arguments(run, OLD))
    else:
        assert " ".join(setting_arguments(run, OLD)) == old


@pytest.mark.parametrize("args", ["--n-parallel 4", "--flash-attn -t 2", "-fa", "--no-mmap --mlock"])
def test_a_flag_that_is_gone_reaches_the_program_as_it_was_typed(args):
    recipe = load_recipe("cpu").with_run(args=tuple(args.split()))
    for words in (cli_arguments(recipe, Path("m"), CLI, Path("t")), serving_arguments(recipe, Path("m"), CLI)):
        assert " ".join(words).endswith(args)
    assert flags_to_settings(recipe.run, CLI).args == tuple(args.removesuffix(" -t 2").split())


def test_an_old_binary_takes_the_old_spelling_as_a_setting():
    found = flags_to_settings(RunSettings(args=("-fa", "--mlock")), OLD)
    assert found == RunSettings(flash_attention="on", mlock=True)


@pytest.mark.parametrize(
    ("line", "today"),
    [
        ("error: invalid argument: --no-mmap", "--load-mode none"),
        ("error: invalid argument: --n_parallel", "`--parallel`"),
        ('error while handling argument "-fa": expected value for argument', "--flash-attn on"),
        ("error: invalid argument: --log-jsonl", "this build's --help"),
    ],
)
def test_the_hint_gives_todays_spelling(line, today):
    failure = explained(line).failure
    assert (failure.class_, today in failure.hint) == ("usage", True)


def test_llama_bench_gets_each_setting_once_and_no_comma():
    args = "[-t, 3, -dev, 'CUDA0,CUDA1', -ot, 'a=CPU,b=CPU', -ot, c=CPU, -nkvo, --lora, /x.gguf, -fa, 'on']"
    recipe = load_recipe("cuda", overrides=[f"run.args={args}", "run.threads=8", "run.batch_threads=6"])
    recipe = recipe.model_copy(update={"run": flags_to_settings(recipe.run, CLI)})
    prefill, decode = (
        " ".join(bench_arguments(recipe, Path("m"), SpeedTest(test=test, tokens=8, depth=0), 2, CLI, BENCH))
        for test in ("prefill", "decode")
    )
    rest = "--device CUDA0/CUDA1 --flash-attn on -ot a=CPU;b=CPU;c=CPU --no-kv-offload 1"
    assert prefill.endswith(f"-p 8 -n 0 -ngl 999 --threads 6 {rest}")
    assert decode.endswith(f"-p 0 -n 8 -ngl 999 --threads 3 {rest}")
    assert left_out(recipe.run, CLI, BENCH) == ["--lora", "/x.gguf"]
    assert not {"--lora", "/x.gguf"} & set(applied(recipe.run, CLI, BENCH).args)


@pytest.mark.parametrize(
    ("args", "rest"),
    [("--no_such", "--no_such"), ("7 -t 2", "7"), ("--no-such 7 -t 2 --nor-this", "--no-such 7 --nor-this")],
)
def test_words_that_the_binary_does_not_know_are_kept_for_it_to_refuse(args, rest):
    assert flags_to_settings(RunSettings(args=args.split()), CLI).args == tuple(rest.split())


@pytest.mark.parametrize(
    ("args", "names"),
    [("-t 2", ["threads"]), ("-t 1 -c 64 --no-mmap", []), ("-lm none", ["mlock"]), ("-lm dio", ["mlock"])],
)
def test_a_flag_that_overrides_a_setting_gives_a_notice(args, names):
    said = warn_about_overridden_settings(RunSettings(threads=1, mlock=True), "run", args.split(), CLI)
    assert [each.split()[0] for each in said] == [f"run.{name}" for name in names]


def test_slots_need_a_server():
    assert [each.split()[0] for each in without_a_server(RunSettings(slots=2))] == ["run.slots"]


@pytest.mark.parametrize("name", sorted(set(SETTINGS) - {"gpu_layers"}))
def test_no_setting_is_dropped_on_its_way_to_llama_bench(name):
    value = {"flash_attention": "on", "priority": "low"}.get(name, "1")
    recipes = [load_recipe("cuda", overrides=changes) for changes in ([], [f"run.{name}={value}"])]
    work = SpeedTest(test="prefill", tokens=8, depth=0)
    plain, changed = (bench_arguments(recipe, Path("m"), work, 1, CLI, BENCH) for recipe in recipes)
    assert plain != changed or left_out(recipes[1].run, CLI, BENCH) == [
        f"run.{name}={'true' if 'batching' in name else 1}"
    ]


HOST = Limits(4, frozenset(range(4)), lowest_nice=0, lockable_bytes=10, openmp=True, model_bytes=99, has_experts=False)


@pytest.mark.parametrize(
    "settings",
    [{"threads": 5}, {"priority": "high"}, {"mlock": True}, {"poll": 100}, {"cpu_moe": 2}, {"cpu_strict": True}],
    ids=str,
)
def test_what_the_host_cannot_honour_is_a_warning(settings):
    (warning,) = warn_about_ineffective_settings(RunSettings().changed(settings), HOST)
    assert warning.startswith(f"run.{next(iter(settings))} ")


def test_a_mask_must_name_our_own_cpus():
    assert not list(warn_about_ineffective_settings(RunSettings(cpu_mask="0xC", threads=2, priority="low"), HOST))
    assert "no effect" in next(warn_about_ineffective_settings(RunSettings(cpu_mask="c"), replace(HOST, cpus=None)))
    with pytest.raises(HarnessError, match="names CPU 4"):
        list(warn_about_ineffective_settings(RunSettings(cpu_mask="0x18"), HOST))


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("bench.sweep.thread=1,2", "did you mean 'threads'"),
        ("bench.sweep.threads=1,many", "'many' is not valid"),
        ("bench.sweep.gpu_layers=0,9", "no device to take layers"),
        ("bench.sweep.slots=1,2", "llama-bench has no such setting"),
        ("bench.sweep.env.LLAMA_ARG_THREADS=1,2", "llama-bench does not read it"),
        ("bench.sweep.env.LD_PRELOAD=/a,/b", "could load code"),
        ("bench.sweep.env.GGML_BACKEND_PATH=/a", "could load code"),
        ("bench.sweep.env.HF_TOKEN=a,b", "is a secret"),
        ("bench.sweep.env.PROXY=https://me:word@host", "is a secret"),
        ("bench.quants=Q9_K", "not a type of llama-quantize"),
        ("run.devices=CUDA0", "has no devices"),
    ],
)
def test_mistakes(override, said):
    with pytest.raises(HarnessError, match=said):
        load_recipe("cpu", overrides=[override])
