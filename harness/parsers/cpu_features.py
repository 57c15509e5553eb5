"""The extensions of a CPU or of a CPU backend, from Linux, llama.cpp's log or the compiler's macros."""

import re
from collections.abc import Collection

from harness.parsers.lines import Log, any_of, scan

# llama.cpp's names, each with the compiler's macro and the flag in /proc/cpuinfo.
_FEATURES = {
    **{name: (f"__{name}__", name.lower()) for name in ("SSSE3", "AVX", "AVX2", "F16C", "FMA", "BMI2", "AMX_INT8")},
    "SSE3": ("__SSE3__", "pni"),
    "SSE42": ("__SSE4_2__", "sse4_2"),
    "AVX_VNNI": ("__AVXVNNI__", "avx_vnni"),
    "AVX512": ("__AVX512F__", "avx512f"),
    "AVX512_VBMI": ("__AVX512VBMI__", "avx512vbmi"),
    "AVX512_VNNI": ("__AVX512VNNI__", "avx512_vnni"),
    "AVX512_BF16": ("__AVX512BF16__", "avx512_bf16"),
    "NEON": ("__ARM_NEON", "asimd"),
    "ARM_FMA": ("__ARM_FEATURE_FMA", "asimd"),
    "FP16_VA": ("__ARM_FEATURE_FP16_VECTOR_ARITHMETIC", "asimdhp"),
    "DOTPROD": ("__ARM_FEATURE_DOTPROD", "asimddp"),
    "MATMUL_INT8": ("__ARM_FEATURE_MATMUL_INT8", "i8mm"),
    **{name: (f"__ARM_FEATURE_{name}", name.lower()) for name in ("SVE", "SVE2", "SME")},
    "RISCV_V": ("__riscv_v", None),
    "VSX": ("__VSX__", None),
}


def features_in_macros(macros: str) -> tuple[str, ...]:
    """Read what `cc -dM -E` prints."""
    defined = set(re.findall(r"^#define (\w+)", macros, re.MULTILINE))
    return tuple(sorted(name for name, (macro, _) in _FEATURES.items() if macro in defined))


def features_in_cpuinfo(flags: Collection[str]) -> tuple[str, ...]:
    return tuple(sorted(name for name, (_, flag) in _FEATURES.items() if flag in flags))


def read_cpu_features(log: Log) -> tuple[str, ...]:
    line = next(iter(scan(log, any_of(["system_info: "]))), None)
    enabled = re.findall(r"(\w+) = 1 \|", line.text if line else "")
    return tuple(sorted(set(enabled) & _FEATURES.keys()))
