"""The extensions of a CPU backend, from llama.cpp's log or from the compiler's macros."""

import re

from harness.parsers.lines import Log, any_of, scan

# llama.cpp's names, by the macro that shows each.
_MACROS = {
    **{f"__{name}__": name for name in ("SSE3", "SSSE3", "AVX", "AVX2", "F16C", "FMA", "BMI2", "AMX_INT8")},
    "__SSE4_2__": "SSE42",
    "__AVXVNNI__": "AVX_VNNI",
    "__AVX512F__": "AVX512",
    **{f"__AVX512{name}__": f"AVX512_{name}" for name in ("VBMI", "VNNI", "BF16")},
    "__ARM_NEON": "NEON",
    "__ARM_FEATURE_FMA": "ARM_FMA",
    "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC": "FP16_VA",
    **{f"__ARM_FEATURE_{name}": name for name in ("DOTPROD", "MATMUL_INT8", "SVE", "SVE2", "SME")},
    "__riscv_v": "RISCV_V",
    "__VSX__": "VSX",
}


def features_in_macros(macros: str) -> tuple[str, ...]:
    """Read what `cc -dM -E` prints."""
    defined = set(re.findall(r"^#define (\w+)", macros, re.MULTILINE))
    return tuple(sorted(name for macro, name in _MACROS.items() if macro in defined))


def read_cpu_features(log: Log) -> tuple[str, ...]:
    line = next(iter(scan(log, any_of(["system_info: "]))), None)
    enabled = re.findall(r"(\w+) = 1 \|", line.text if line else "")
    return tuple(sorted(set(enabled) & set(_MACROS.values())))
