import signal
from types import SimpleNamespace

import pytest

from harness import load_recipe
from harness.checks.ending import judge_death, with_cpu_features
from harness.parsers.cpu_features import features_in_cpuinfo
from tests.support.logs import facts_of

HASWELL = "fpu pni ssse3 fma sse4_2 avx f16c avx2 bmi2"
AMX = ("AMX_INT8", "AVX2", "AVX512")


@pytest.mark.parametrize(
    ("variants", "logged", "flags", "settings", "said", "advises_variants"),
    [
        ([AMX], (), HASWELL, [], "the build uses AMX_INT8, AVX512, which this CPU lacks", True),
        ([], AMX, f"{HASWELL} avx512f", [], "the build uses AMX_INT8, which this CPU lacks", True),
        ([AMX], (), f"{HASWELL} avx512f amx_int8", [], "although this CPU has the build's extensions", False),
        ([AMX, ("AVX2",)], ("AVX2",), HASWELL, [], "although this CPU has the build's extensions: AVX2", False),
        ([AMX, ("AVX2",)], (), HASWELL, [], None, True),
        ([AMX], (), "", [], None, True),
        ([("AVX2",)], (), HASWELL, ["run.emulate=Nehalem"], None, True),
    ],
)
def test_the_cpu_is_blamed_only_for_an_extension_that_it_lacks(
    variants, logged, flags, settings, said, advises_variants
):
    record = SimpleNamespace(
        build=SimpleNamespace(cpu_features=dict(enumerate(variants))),
        run=SimpleNamespace(cpu_features=logged),
        host=SimpleNamespace(cpu_features=features_in_cpuinfo(flags.split())),
        recipe=load_recipe(overrides=settings),
    )
    failure = with_cpu_features(judge_death("llama-cli", -signal.SIGILL, facts_of(""), 0), record).failure
    assert said in failure.summary if said else failure.summary == "the program was ended by an illegal instruction"
    assert ("cpu-variants" in failure.hint) == advises_variants
