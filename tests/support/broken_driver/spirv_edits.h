// The mistakes of a shader compiler, as edits of SPIR-V. Each replaces `shader` with a changed copy.
#include <spirv/unified1/GLSL.std.450.h>
#include <spirv/unified1/spirv.h>

enum { HEADER_WORDS = 5, ID_BOUND = 3, MAX_COMPONENTS = 4 };

typedef struct {
    uint32_t *words;
    size_t count;
} Code;

static __thread Code shader;

static void append(Code *code, const uint32_t *words, size_t count) {
    code->words = realloc(code->words, 4 * (code->count + count));
    memcpy(code->words + code->count, words, 4 * count);
    code->count += count;
}

#define OPCODE(at) ((at)[0] & SpvOpCodeMask)
#define LENGTH(at) ((at)[0] >> SpvWordCountShift)
#define EACH(at, code) for (uint32_t *at = code.words + HEADER_WORDS; at < code.words + code.count; at += LENGTH(at))
#define KEEP(at) append(&shader, at, LENGTH(at))
#define EMIT(opcode, ...) \
    ({ \
        uint32_t words[] = {opcode, __VA_ARGS__}; \
        words[0] |= sizeof words / 4 << SpvWordCountShift; \
        KEEP(words); \
    })

// An operation is an opcode, such as OP(FAdd), or a function of GLSL, such as GLSL(Exp).
#define OP(name) SpvOp##name
#define GLSL(name) (GLSLstd450##name << 16 | SpvOpExtInst)

static bool is(const uint32_t *at, uint32_t operation) {
    return operation == (OPCODE(at) == SpvOpExtInst ? at[4] << 16 | SpvOpExtInst : OPCODE(at));
}

// Start `shader` anew with only its header, and return what it was.
static Code rewrite(void) {
    Code old = shader;
    shader = (Code){0};
    append(&shader, old.words, HEADER_WORDS);
    return old;
}

static uint32_t new_id(void) { return shader.words[ID_BOUND]++; }

static uint32_t bits(float value) { return (union { float value; uint32_t bits; }){value}.bits; }

// The id of a scalar or vector type, or 0. `size` is a scalar's bits, or a vector's component type.
static uint32_t find_type(Code code, SpvOp opcode, uint32_t size, uint32_t last) {
    EACH(at, code) if (OPCODE(at) == opcode && at[2] == size && (LENGTH(at) == 3 || at[3] == last)) return at[1];
    return 0;
}

static uint32_t declare_type(SpvOp opcode, uint32_t size, uint32_t last) {
    uint32_t id = find_type(shader, opcode, size, last);
    if (!id) EMIT(opcode, id = new_id(), size, last);
    return id;
}

// Both must be opcodes or both functions, with the same operands.
static void swap(uint32_t operation, uint32_t other) {
    Code old = rewrite();
    EACH(at, old) {
        KEEP(at);
        if (!is(at, operation)) continue;
        uint32_t *copy = shader.words + shader.count - LENGTH(at);
        if (OPCODE(at) == SpvOpExtInst) copy[4] = other >> 16;
        else copy[0] = LENGTH(at) << SpvWordCountShift | other;
    }
}

// The result is the first operand.
static void skip(uint32_t operation) {
    Code old = rewrite();
    EACH(at, old) {
        if (is(at, operation)) EMIT(SpvOpCopyObject, at[1], at[2], at[OPCODE(at) == SpvOpExtInst ? 5 : 3]);
        else KEEP(at);
    }
}

static void drop_barriers(void) {
    Code old = rewrite();
    EACH(at, old) if (!is(at, OP(ControlBarrier))) KEEP(at);
}

static void swap_constant(uint32_t value, uint32_t other) {
    Code old = rewrite();
    EACH(at, old) {
        if (is(at, OP(Constant)) && LENGTH(at) == 4 && at[3] == value) EMIT(SpvOpConstant, at[1], at[2], other);
        else KEEP(at);
    }
}

// The argument of a function of one 32-bit float stops at `limit`.
static void limit_argument(uint32_t function, float limit) {
    Code old = rewrite();
    uint32_t real = find_type(old, SpvOpTypeFloat, 32, 0), constant = new_id();
    EACH(at, old) {
        if (is(at, function) && at[1] == real) {
            uint32_t limited = new_id();
            EMIT(SpvOpExtInst, real, limited, at[3], GLSLstd450FMin, at[5], constant);
            EMIT(SpvOpExtInst, real, at[2], at[3], at[4], limited);
        } else KEEP(at);
        if (is(at, OP(TypeFloat)) && at[1] == real) EMIT(SpvOpConstant, real, constant, bits(limit));
    }
}

// For each number of components: the float type, the unsigned type, and `mask` in that type.
typedef struct {
    uint32_t real, integer, mask;
} Masking;

static void declare_masks(Masking *by_size, uint32_t mask) {
    Masking one = by_size[0] = (Masking){find_type(shader, SpvOpTypeFloat, 32, 0), declare_type(SpvOpTypeInt, 32, 0), new_id()};
    EMIT(SpvOpConstant, one.integer, one.mask, mask);
    for (uint32_t size = 2; size <= MAX_COMPONENTS; size++) {
        Masking *vector = &by_size[size - 1];
        vector->real = find_type(shader, SpvOpTypeVector, one.real, size);
        vector->integer = declare_type(SpvOpTypeVector, one.integer, size);
        vector->mask = new_id();
        uint32_t first = (3 + size) << SpvWordCountShift | SpvOpConstantComposite;
        uint32_t composite[] = {first, vector->integer, vector->mask, one.mask, one.mask, one.mask, one.mask};
        KEEP(composite);
    }
}

// Results in 32-bit floats keep only `kept` of their mantissa's 23 bits.
static void keep_bits(uint32_t operation, int kept) {
    Code old = rewrite();
    Masking by_size[MAX_COMPONENTS] = {0};
    EACH(at, old) {
        if (is(at, OP(Function)) && !by_size[0].mask) declare_masks(by_size, ~0u << (23 - kept));
        KEEP(at);
        for (Masking *type = by_size; type < by_size + MAX_COMPONENTS; type++) {
            if (!is(at, operation) || at[1] != type->real) continue;
            uint32_t exact = new_id(), whole = new_id(), masked = new_id();
            shader.words[shader.count - LENGTH(at) + 2] = exact;
            EMIT(SpvOpBitcast, type->integer, whole, exact);
            EMIT(SpvOpBitwiseAnd, type->integer, masked, whole, type->mask);
            EMIT(SpvOpBitcast, type->real, at[2], masked);
        }
    }
}
