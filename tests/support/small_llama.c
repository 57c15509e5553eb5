// A library with as much of llama.cpp as the probe calls, and a program that uses it. Macros choose its era:
//
//   MORE           the defaults of llama_context_params between n_seq_max and n_threads, each followed by a comma
//   DECODE         it has llama_decode
//   PROCESS        it has llama_process; with HALF, it lacks one of the batch functions
//   NO_CALLBACK    it lacks one of ggml's functions
//   PROGRAM        this is the program, which prints the context's parameters as the library got them
//
// A token's two logits are its id, and 10 times its position plus its sequence.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { WORDS = 30, MOST_TOKENS = 64 };
struct params { uint32_t words[WORDS]; };
struct batch {
    int32_t count, *tokens;
    float *embeddings;
    int32_t *positions, *sequence_counts, **sequences;
    int8_t *has_logits;
};

struct params llama_context_default_params(void);
void *llama_init_from_model(void *model, struct params params);
int32_t llama_decode(void *context, struct batch batch);
int32_t llama_process(void *context, int type, void *batch);

#ifdef PROGRAM
static void *context;

static void make_context(void) {
    struct params params;
    for (int index = 0; index < WORDS; index++) params.words[index] = 100 + index;
    context = llama_init_from_model(NULL, params);
}

int main(void) {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    // On a stack that ends soon after the parameters, reading past them is a crash.
    enum { STACK = 1 << 20, GUARD = 1 << 16 };
    char *stack = mmap(NULL, STACK + GUARD, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack + STACK, GUARD, PROT_NONE);
    ucontext_t outer, inner;
    getcontext(&inner);
    inner.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK}, inner.uc_link = &outer;
    makecontext(&inner, make_context, 0);
    swapcontext(&outer, &inner);
#else
    make_context();
#endif
#if defined(DECODE)
    llama_decode(context, (struct batch){0});
#elif defined(PROCESS)
    llama_process(context, 1, NULL);
#endif
    puts("ended by itself");
    return 0;
}
#else
static float rows[MOST_TOKENS][2];
static bool has_row[MOST_TOKENS];

struct params llama_context_default_params(void) { return (struct params){{512, 2048, 512, 1, MORE 4, 4}}; }

void *llama_init_from_model(void *model, struct params params) {
    for (int index = 0; index < WORDS; index++) printf("%u%c", params.words[index], index + 1 < WORDS ? ' ' : '\n');
    return rows;
}

#ifdef DECODE
int32_t llama_decode(void *context, struct batch batch) {
    for (int index = 0; index < batch.count; index++) {
        rows[index][0] = batch.tokens[index], rows[index][1] = 10 * batch.positions[index] + *batch.sequences[index];
        has_row[index] = batch.has_logits[index];
    }
    return 0;
}
#endif

#ifdef PROCESS
int32_t llama_process(void *context, int type, void *batch) { return type != 1; }
int *llama_batch_ext_init(void *context) { return calloc(1, sizeof(int)); }
void llama_batch_ext_free(int *count) { free(count); }

int32_t llama_batch_ext_add_token(int *count, int32_t sequence, int32_t token) {
    rows[*count][0] = token, rows[*count][1] = sequence;
    return (*count)++;
}

bool llama_batch_ext_set_output_logits(int *count, int32_t index, bool is_wanted) {
    has_row[index] = is_wanted;
    return true;
}

#ifndef HALF
bool llama_batch_ext_set_pos(int *count, int32_t index, const int32_t *position) {
    rows[index][1] += 10 * *position;
    return true;
}
#endif
#endif

float *llama_get_logits_ith(void *context, int32_t index) { return has_row[index] ? rows[index] : NULL; }
void *llama_get_model(void *context) { return context; }
void *llama_model_get_vocab(void *model) { return model; }
int32_t llama_vocab_n_tokens(void *vocabulary) { return 2; }

int32_t llama_tokenize(void *vocabulary, const char *text, int32_t length, int32_t *ids, int32_t most, bool a, bool b) {
    for (int index = 0; index < length; index++) ids[index] = text[index] - '0';
    return length;
}

// It computes no graph, so the probe only looks for these.
#define UNUSED(name) void name(void) { abort(); }
UNUSED(ggml_graph_n_nodes) UNUSED(ggml_graph_node) UNUSED(ggml_op_desc) UNUSED(ggml_get_name) UNUSED(ggml_type_name)
UNUSED(ggml_nbytes) UNUSED(ggml_is_contiguous) UNUSED(ggml_fp16_to_fp32) UNUSED(ggml_backend_name)
UNUSED(ggml_backend_tensor_get) UNUSED(ggml_backend_sched_get_tensor_backend)
#ifndef NO_CALLBACK
UNUSED(ggml_backend_sched_set_eval_callback)
#endif
#endif
