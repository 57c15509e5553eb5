"""ggml's tensor types and llama.cpp's file types. The gguf package has them too, but takes 0.2 s to import."""

from typing import NamedTuple


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int
    scales: tuple[int, ...] = (0,)
    """Where a quantized block has 16-bit floats."""


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4, ()),
    1: TensorType("F16", 1, 2, ()),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20, (0, 2)),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24, (0, 2)),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84, (80, 82)),
    11: TensorType("Q3_K", 256, 110, (108,)),
    12: TensorType("Q4_K", 256, 144, (0, 2)),
    13: TensorType("Q5_K", 256, 176, (0, 2)),
    14: TensorType("Q6_K", 256, 210, (208,)),
    15: TensorType("Q8_K", 256, 292, ()),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    24: TensorType("I8", 1, 1, ()),
    25: TensorType("I16", 1, 2, ()),
    26: TensorType("I32", 1, 4, ()),
    27: TensorType("I64", 1, 8, ()),
    28: TensorType("F64", 1, 8, ()),
    29: TensorType("IQ1_M", 256, 56, ()),
    30: TensorType("BF16", 1, 2, ()),
    34: TensorType("TQ1_0", 256, 54, (52,)),
    35: TensorType("TQ2_0", 256, 66, (64,)),
    39: TensorType("MXFP4", 32, 17, ()),
    40: TensorType("NVFP4", 64, 36, ()),
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1, ()),
}
TYPE_NUMBERS = {kind.name: number for number, kind in TENSOR_TYPES.items()}

FILE_TYPES = {
    **dict(enumerate(("F32", "F16", "Q4_0", "Q4_1"))),
    **dict(enumerate(("Q8_0", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M"), start=7)),
    **dict(enumerate(("Q5_K_S", "Q5_K_M", "Q6_K", "IQ2_XXS", "IQ2_XS", "Q2_K_S", "IQ3_XS", "IQ3_XXS"), start=16)),
    **dict(enumerate(("IQ1_S", "IQ4_NL", "IQ3_S", "IQ3_M", "IQ2_S", "IQ2_M", "IQ4_XS", "IQ1_M", "BF16"), start=24)),
    **dict(enumerate(("TQ1_0", "TQ2_0", "MXFP4_MOE", "NVFP4", "Q1_0", "Q2_0", "F8_E4M3"), start=36)),
}
