"""The planted bugs. `shim.c` says what `kernels`, `when`, `shader` and `dispatch` mean."""

from dataclasses import dataclass, replace

from gguf import GGMLQuantizationType


@dataclass(frozen=True)
class Work:
    """A prompt for each sequence, and then one decoded token for each."""

    tokens: int = 24
    micro_batch: int = 512
    sequences: int = 1
    flash_attention: bool = True
    weights: str = "f16"
    cache: str = "f16"
    experts: bool = False


@dataclass(frozen=True)
class Bug:
    name: str
    what: str
    kernels: str
    work: Work  # a small piece of work that meets the bug
    only: str = ""  # the size or type that it depends on
    when: str = "true"
    shader: str = ""
    dispatch: str = ""


PROMPT = Work()
DECODING = Work(tokens=3, micro_batch=1)
UNFUSED = Work(flash_attention=False)
LARGE = Work(tokens=512)
LARGE_UNFUSED = Work(tokens=512, flash_attention=False)
LONG = Work(tokens=2100)
LONG_UNFUSED = Work(tokens=1100, flash_attention=False)
SEVERAL = Work(tokens=12, sequences=2)
SEVERAL_UNFUSED = replace(SEVERAL, flash_attention=False)
EXPERTS = Work(experts=True)

# The words of the push constants that rows use, from ggml-vulkan's `vk_*_push_constants`:
ROPE = "^rope_"
SOFTMAX = "^soft_max"  # 0 columns, 1 the mask's rows, 3 tokens, 6 the mask's sequences, 7 its row stride
NORM = "^rms_norm"  # 2 rows, 26 epsilon
GLU = "^swiglu"  # 0 elements
ADD = "^add_"  # 0 elements
MAT_VEC = "^mul_mat_vec_(f|bf|q|iq|mx)"  # 5 the stride of the vectors, 7 what is fused
MAT_MAT = "^matmul_(f|bf|q|iq|mx)"  # 1 tokens, 2 the terms of a sum
SET_ROWS = "^set_rows"  # 0 elements, 1 columns, 2 rows
# 0 queries, 1 keys, 4 sequences, 13 the mask's sequences, 18 and 19 the keys' strides for heads and sequences
FLASH = "^flash_attn"


def _of_type(name):
    """Newer kernels serve many types, and are told which in specialization constant 12."""
    number = GGMLQuantizationType[name.upper()].value
    return f'strstr(name, "_{name}_") || (strstr(name, "_quant_") || strstr(name, "flash_")) && spec[12] == {number}'


def _typed(name, what, kernels, weights, **fault):
    work = replace(DECODING if kernels == MAT_VEC else PROMPT, weights=weights)
    return Bug(name, what, kernels, work, f"{weights.upper()} weights", _of_type(weights), **fault)


# fmt: off
_ANY_WORK = [
    Bug("rope-sine-as-tanh", "Sine is computed as tanh", ROPE, PROMPT, shader="swap(GLSL(Sin), GLSL(Tanh))"),
    Bug("rope-sign", "A subtraction in the rotation adds", ROPE, PROMPT, shader="swap(OP(FSub), OP(FAdd))"),
    Bug("rope-coarse-sine", "Sine and cosine have 3 bits", ROPE, PROMPT,
        shader="keep_bits(GLSL(Sin), 3); keep_bits(GLSL(Cos), 3)"),
    Bug("softmax-exp2", "exp is computed as exp2", SOFTMAX, UNFUSED, shader="swap(GLSL(Exp), GLSL(Exp2))"),
    Bug("softmax-coarse-sum", "The sum's reciprocal has 2 bits", SOFTMAX, UNFUSED, shader="keep_bits(OP(FDiv), 2)"),
    Bug("mask-ignored", "Softmax does not read the mask", SOFTMAX, UNFUSED, dispatch="push[1] = 0"),
    Bug("mask-first-row", "Every token gets the first token's mask", SOFTMAX, UNFUSED, dispatch="push[7] = 0"),
    Bug("norm-coarse-root", "The inverse square root has 3 bits", NORM, PROMPT,
        shader="keep_bits(GLSL(InverseSqrt), 3)"),
    Bug("norm-barriers", "The reduction has no barriers", NORM, PROMPT, shader="drop_barriers()"),
    Bug("norm-weight-skipped", "The constant that turns on the fused multiplication is lost", "^rms_norm_mul", PROMPT,
        shader="spec[1] = 0"),
    Bug("glu-exp2", "SiLU's exp is computed as exp2", GLU, PROMPT, shader="swap(GLSL(Exp), GLSL(Exp2))"),
    Bug("glu-sign", "SiLU's negation is lost", GLU, PROMPT, shader="skip(OP(FNegate))"),
    Bug("glu-coarse-division", "SiLU's division has 2 bits", GLU, PROMPT, shader="keep_bits(OP(FDiv), 2)"),
    Bug("add-tail", "The last 32 elements are not added", ADD, PROMPT, dispatch="push[0] -= MIN(push[0], 32)"),
    Bug("add-coarse", "Sums have 4 bits", ADD, PROMPT, shader="keep_bits(OP(FAdd), 4)"),
    Bug("mat-vec-coarse-dot", "Dot products and multiply-adds have 3 bits", MAT_VEC, DECODING,
        shader="keep_bits(OP(Dot), 3); keep_bits(GLSL(Fma), 3)"),
    Bug("mat-vec-last-group", "The last workgroup does not run", MAT_VEC, DECODING, dispatch="groups[0]--"),
    Bug("mat-vec-fused-add", "The fused addition is lost", MAT_VEC, DECODING, dispatch="push[7] = 0"),
    Bug("mat-mat-tail", "Each sum lacks its last 32 terms", MAT_MAT, PROMPT, dispatch="push[2] -= MIN(push[2], 32)"),
    Bug("mat-mat-barriers", "Tiles are read with no barrier", MAT_MAT, PROMPT, shader="drop_barriers()"),
    Bug("get-rows-tail", "The last 32 columns are not copied", "^get_rows", PROMPT,
        dispatch="push[1] -= MIN(push[1], 32)"),
    Bug("kv-write-tail", "The last 32 values are not stored", SET_ROWS, PROMPT, dispatch="push[0] -= MIN(push[0], 32)"),
    Bug("kv-write-coarse", "Values are stored with 2 bits", SET_ROWS, PROMPT, shader="keep_bits(OP(Load), 2)"),
    Bug("copy-tail", "The last 32 elements are not copied", "cpy_", UNFUSED, dispatch="push[0] -= MIN(push[0], 32)"),
    Bug("flash-exp2", "exp is computed as exp2", FLASH, PROMPT, shader="swap(GLSL(Exp), GLSL(Exp2))"),
    Bug("flash-mask-ignored", "The constant that turns on the mask is lost", FLASH, PROMPT, shader="spec[10] &= ~3"),
    Bug("flash-first-head", "Every head reads the first head's keys", FLASH, PROMPT, dispatch="push[18] = 0"),
]

_BY_SIZE = [
    Bug("norm-256-groups", "At most 256 workgroups run", NORM, LARGE, "over 256 tokens in a batch",
        "groups[0] > 256", dispatch="push[2] = groups[0] = 256"),
    Bug("glu-third-axis", "The third axis of workgroups is ignored", GLU, LARGE, "over 262,144 activations in a batch",
        "groups[2] > 1", dispatch="groups[2] = 1"),
    Bug("mat-mat-last-tile", "The last tile of tokens is not computed", MAT_MAT, LARGE, "512 tokens in a batch",
        "push[1] >= 512", dispatch="groups[1]--"),
    Bug("kv-write-256-rows", "At most 256 rows are stored", SET_ROWS, LARGE, "over 256 tokens in a batch",
        "push[1] > 1 && push[2] > 256", dispatch="push[0] = push[1] * 256"),
    Bug("flash-large-exp2", "exp is computed as exp2", FLASH, LARGE, "over 128 tokens in a batch",
        "push[0] > 128", shader="swap(GLSL(Exp), GLSL(Exp2))"),
    Bug("softmax-last-groups", "The last row of workgroups does not run", SOFTMAX, LARGE_UNFUSED,
        "over 128 tokens in a batch", "push[3] > 128", dispatch="groups[1]--"),
    Bug("rope-range", "Sine and cosine stop at 2,048 radians", ROPE, LONG, "positions over 2,048",
        shader="limit_argument(GLSL(Sin), 2048); limit_argument(GLSL(Cos), 2048)"),
    Bug("flash-2048-keys", "Decoding reads only 2,048 keys", FLASH, LONG, "positions over 2,048",
        "push[0] <= 8 && push[1] > 2048", dispatch="push[1] = 2048"),
    Bug("softmax-long-exp2", "The kernel for long rows computes exp as exp2", SOFTMAX, LONG_UNFUSED,
        "positions over 1,024", "push[0] > 1024", shader="swap(GLSL(Exp), GLSL(Exp2))"),
    Bug("mat-vec-1024-values", "Decoding sums only 1,024 cached values", "^mul_mat_vec_nc", LONG_UNFUSED,
        "positions over 1,024", "push[0] > 1024", dispatch="push[0] = 1024"),
    Bug("flash-first-sequence", "Every sequence reads the first one's keys", FLASH, SEVERAL, "several sequences",
        "push[4] > 1", dispatch="push[19] = 0"),
    Bug("flash-shared-mask", "Every sequence gets the first one's mask", FLASH, SEVERAL, "several sequences",
        "push[13] > 1", dispatch="push[13] = 1"),
    Bug("softmax-shared-mask", "Every sequence gets the first one's mask", SOFTMAX, SEVERAL_UNFUSED,
        "several sequences", "push[6] > 1", dispatch="push[6] = 1"),
    Bug("mat-vec-first-vector", "Every token gets the first one's product", MAT_VEC, SEVERAL,
        "2 to 8 tokens in a batch", "spec[2] > 1", dispatch="push[5] = 0"),
]

_BY_TYPE = [
    Bug("f16-coarse", "Weights are widened with 2 bits", "^mul_mat_vec_f16", DECODING, "F16 weights",
        shader="keep_bits(OP(FConvert), 2)"),
    _typed("bf16-coarse", "Weights are widened with 2 bits", MAT_VEC, "bf16", shader="keep_bits(OP(Bitcast), 2)"),
    _typed("q8_0-unsigned", "Signed bytes are read as unsigned", MAT_MAT, "q8_0",
           shader="swap(OP(ConvertSToF), OP(ConvertUToF))"),
    _typed("q4_0-offset", "The offset is 7.5, not 8", MAT_VEC, "q4_0", shader="swap_constant(bits(8), bits(7.5))"),
    _typed("q5_0-offset", "The offset is 15, not 16", MAT_MAT, "q5_0", shader="swap_constant(bits(16), bits(15))"),
    _typed("q4_k-minimum", "A block's minimum has the wrong sign", MAT_VEC, "q4_k", shader="skip(OP(FNegate))"),
    _typed("q6_k-offset", "The offset is 31, not 32", MAT_VEC, "q6_k", shader="swap_constant(bits(32), bits(31))"),
    _typed("iq4_nl-table", "One entry of the table has the wrong sign", MAT_VEC, "iq4_nl",
           shader="swap_constant(-22, 22)"),
    _typed("iq4_xs-table", "One entry of the table has the wrong sign", MAT_MAT, "iq4_xs",
           shader="swap_constant(-22, 22)"),
    _typed("mxfp4-table", "One entry of the table has the wrong sign", MAT_VEC, "mxfp4",
           shader="swap_constant(-3, 3)"),
    Bug("kv-q8_0-magnitude", "A block's scale ignores negative values", "^set_rows.*q8_0", Work(cache="q8_0"),
        "a Q8_0 cache", shader="skip(GLSL(FAbs))"),
    Bug("flash-q4_0-offset", "The offset is 7, not 8", FLASH, Work(cache="q4_0"), "a Q4_0 cache", _of_type("q4_0"),
        shader="swap_constant(bits(8), bits(7)); swap_constant(0x4800, 0x4700)"),  # in 32 and in 16 bits
    Bug("routing-reversed", "The comparison that picks experts is reversed", "^(topk_moe|argsort)", EXPERTS, "experts",
        shader="swap(OP(FOrdGreaterThan), OP(FOrdLessThan))"),
    Bug("routing-exp2", "The experts' weights use exp2", "^(topk_moe|soft_max)", EXPERTS, "experts",
        'strstr(name, "topk") || !push[1]', shader="swap(GLSL(Exp), GLSL(Exp2))"),
    Bug("experts-first-decoding", "Decoding always reads the first expert", "^mul_mat_vec_id", EXPERTS, "experts",
        dispatch="push[4] = 0"),
    Bug("experts-last-skipped", "A prompt's last expert does not run", "^matmul_id", EXPERTS, "experts",
        dispatch="groups[2]--"),
]
# fmt: on

BUGS = {bug.name: bug for bug in (*_ANY_WORK, *_BY_SIZE, *_BY_TYPE)}
