// Preloaded into llama-cli, this decodes the harness's batches in the program's own context, in place of the
// program's first batch, and then ends the program. HARNESS_PROBE_FOLDER names a folder:
//
//   text      in   What to tokenize.
//   plan      in   For each batch "TOKENS WATCHED", then for each token "PLACE_IN_TEXT SEQUENCE POSITION HAS_LOGITS".
//   logits    out  32-bit floats, a row for each token that has logits.
//   tokens    out  32-bit integers, the id of each token that was decoded.
//   backends  out  "BACKEND OPERATION NAME" for each matrix product and attention.
//   nodes     out  For each operation of a watched batch: its name, a description and a sketch of its result.
//   library   out  The file that the CPU backend came from.
//   done      out  The size of the vocabulary. Written last, and only if all went well.
//   unusable  out  Why the probe cannot work in this program, which then runs as it would without the probe. With
//                  `done`, why there are no nodes.
//
// HARNESS_PROBE_VARIANT names a variant of the CPU backend, which is then the only backend that is loaded.
#include "llama_layout.h"

#include <dlfcn.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST_TOKENS = 1 << 15, SKETCH = 128 };
enum { GAVE_UP = 75, CANNOT_EXECUTE = 76 };  // exit statuses that llama.cpp does not use

// The functions that are called here. Each is found by its name, and a missing one leaves the program alone.
#define FUNCTIONS(F)                                                                      \
    F(void *, llama_get_model, (void *))                                                  \
    F(void *, llama_model_get_vocab, (void *))                                            \
    F(int32_t, llama_vocab_n_tokens, (void *))                                            \
    F(int32_t, llama_tokenize, (void *, const char *, int32_t, int32_t *, int32_t, bool, bool)) \
    F(float *, llama_get_logits_ith, (void *, int32_t))                                   \
    F(int, ggml_graph_n_nodes, (void *))                                                  \
    F(struct tensor *, ggml_graph_node, (void *, int))                                    \
    F(const char *, ggml_op_desc, (const struct tensor *))                                \
    F(const char *, ggml_get_name, (const struct tensor *))                               \
    F(const char *, ggml_type_name, (int))                                                \
    F(size_t, ggml_nbytes, (const struct tensor *))                                       \
    F(bool, ggml_is_contiguous, (const struct tensor *))                                  \
    F(float, ggml_fp16_to_fp32, (uint16_t))                                               \
    F(const char *, ggml_backend_name, (void *))                                          \
    F(void, ggml_backend_tensor_get, (const struct tensor *, void *, size_t, size_t))     \
    F(void *, ggml_backend_sched_get_tensor_backend, (void *, struct tensor *))           \
    F(void, ggml_backend_sched_set_eval_callback, (void *, bool (*)(struct tensor *, bool, void *), void *))

// These take the place of llama_decode, in a library that has them all.
#define PROCESS_FUNCTIONS(F)                                             \
    F(void *, llama_batch_ext_init, (void *))                            \
    F(void, llama_batch_ext_free, (void *))                              \
    F(int32_t, llama_batch_ext_add_token, (void *, int32_t, int32_t))    \
    F(bool, llama_batch_ext_set_pos, (void *, int32_t, const int32_t *)) \
    F(bool, llama_batch_ext_set_output_logits, (void *, int32_t, bool))  \
    F(int32_t, llama_process, (void *, int, void *))

#define DECLARE(result, name, parameters) result(*name) parameters;
static struct functions {
    FUNCTIONS(DECLARE)
    PROCESS_FUNCTIONS(DECLARE)
    int32_t (*llama_decode)(void *, struct batch);
} call;

// Where the program's functions are. On Linux, a search from the start would find the wrappers in this file.
#ifdef __APPLE__
#define THE_PROGRAMS RTLD_DEFAULT
#else
#define THE_PROGRAMS RTLD_NEXT
#endif

static FILE *backends, *nodes;
static int is_watched;
static bool marks_computed;
static atomic_bool is_refused;

static FILE *open_file(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("HARNESS_PROBE_FOLDER"), name);
    return fopen(path, mode);
}

// Writes the first reason to `unusable`, and returns false.
static bool refuse(const char *why) {
    FILE *file = atomic_exchange(&is_refused, true) ? NULL : open_file("unusable", "w");
    if (file) fprintf(file, "%s\n", why), fclose(file);
    return false;
}

static bool find_functions(struct functions *found) {
    const char *lacking = NULL;
#define FIND(result, name, parameters) \
    if (!(found->name = dlsym(THE_PROGRAMS, #name))) lacking = "this llama.cpp lacks " #name;
    PROCESS_FUNCTIONS(FIND)
    if (lacking) found->llama_process = NULL;
    found->llama_decode = dlsym(THE_PROGRAMS, "llama_decode");
    bool can_decode = found->llama_process || found->llama_decode;
    lacking = can_decode ? NULL : "this llama.cpp has neither llama_decode nor llama_process with its batch functions";
    FUNCTIONS(FIND)
    dlerror();  // The program must not find our error there.
    return !lacking || refuse(lacking);
}

static bool is_usable(struct functions *found) {
    return getenv("HARNESS_PROBE_FOLDER") && !is_refused && find_functions(found);
}

static void describe(const struct tensor *tensor) {
    fprintf(nodes, "%s[%lld,%lld,%lld,%lld]", call.ggml_type_name(tensor->type), (long long)tensor->ne[0],
            (long long)tensor->ne[1], (long long)tensor->ne[2], (long long)tensor->ne[3]);
}

// Adds each value, with a random sign, to one of a few sums. Distances between sketches are those between tensors.
static bool sketch(const struct tensor *node, double *sums) {
    size_t bytes = call.ggml_nbytes(node), count = bytes / node->nb[0];
    void *data = malloc(bytes);
    if (!data) return false;
    call.ggml_backend_tensor_get(node, data, 0, bytes);
    uint64_t random = 1;
    for (size_t index = 0; index < count; index++) {
        float value = node->type ? call.ggml_fp16_to_fp32(((uint16_t *)data)[index]) : ((float *)data)[index];
        random = random * 6364136223846793005u + 1442695040888963407u;
        if (value != -INFINITY) sums[(random >> 48) % SKETCH] += random >> 63 ? value : -value;  // masks hold -inf
    }
    free(data);
    return true;
}

static bool watch_node(struct tensor *node, bool is_asking, void *unused) {
    (void)unused;
    const char *operation = call.ggml_op_desc(node);
    bool is_view = node->view_src && strstr("VIEW RESHAPE PERMUTE TRANSPOSE", operation);
    if (is_asking && marks_computed && !(node->flags & FLAG_COMPUTE)) return false;
    if (is_asking) return node->type <= F16 && !is_view && call.ggml_is_contiguous(node) && call.ggml_nbytes(node);
    double sums[SKETCH] = {0};
    if (!sketch(node, sums)) return true;
    fprintf(nodes, "%s\t%s(", node->name, operation);
    for (int index = 0; index < TENSOR_SOURCES && node->src[index]; index++) {
        fputs(index ? ", " : "", nodes);
        describe(node->src[index]);
    }
    fputs(") -> ", nodes);
    describe(node);
    fputc('\t', nodes);
    // As bytes, since printf's decimal point depends on the program's locale.
    for (size_t index = 0; index < sizeof sums; index++) fprintf(nodes, "%02x", ((unsigned char *)sums)[index]);
    fputc('\n', nodes);
    return true;
}

WRAPPER(int, ggml_backend_sched_graph_compute_async, (void *scheduler, void *graph)) {
    // A program whose llama.cpp has renamed its functions reaches only this wrapper, so the reason is written here.
    static atomic_flag is_checked = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&is_checked)) is_usable(&(struct functions){0});
    if (!backends) return WRAPPED(ggml_backend_sched_graph_compute_async)(scheduler, graph);
    const struct ggml *ggml = ggml_of(CALLER);
    bool can_watch = is_watched && ggml && !ggml->unusable;
    if (is_watched && ggml && ggml->unusable) refuse(ggml->unusable);
    for (int index = 0; index < call.ggml_graph_n_nodes(graph); index++) {
        struct tensor *node = call.ggml_graph_node(graph, index);
        if (can_watch && node->flags & FLAG_COMPUTE) marks_computed = true;
        const char *operation = call.ggml_op_desc(node);
        void *backend = call.ggml_backend_sched_get_tensor_backend(scheduler, node);
        if (backend && (!strncmp(operation, "MUL_MAT", 7) || !strncmp(operation, "FLASH_ATTN", 10)))
            fprintf(backends, "%s\t%s\t%s\n", call.ggml_backend_name(backend), operation, call.ggml_get_name(node));
    }
    if (can_watch) call.ggml_backend_sched_set_eval_callback(scheduler, watch_node, NULL);
    int status = WRAPPED(ggml_backend_sched_graph_compute_async)(scheduler, graph);
    call.ggml_backend_sched_set_eval_callback(scheduler, NULL, NULL);
    return status;
}

// Reads a number that is not negative. fscanf and strtol would need the glibc that this was built with, from 2.38 on.
static bool read_number(FILE *file, int *number) {
    int letter;
    while ((letter = getc(file)) == ' ' || letter == '\n') {}
    bool is_number = letter >= '0' && letter <= '9';
    for (*number = 0; letter >= '0' && letter <= '9'; letter = getc(file)) *number = *number * 10 + (letter - '0');
    return is_number;
}

static bool decode(void *context, struct batch batch) {
    if (!call.llama_process) return call.llama_decode(context, batch) == 0;
    void *filled = call.llama_batch_ext_init(context);
    if (!filled) return false;
    bool is_whole = true;
    for (int index = 0; is_whole && index < batch.count; index++)
        is_whole = call.llama_batch_ext_add_token(filled, *batch.sequences[index], batch.tokens[index]) == index &&
                   call.llama_batch_ext_set_pos(filled, index, &batch.positions[index]) &&
                   call.llama_batch_ext_set_output_logits(filled, index, batch.has_logits[index]);
    is_whole = is_whole && call.llama_process(context, PROCESS_DECODE, filled) == 0;
    call.llama_batch_ext_free(filled);
    return is_whole;
}

static bool decode_plan(void *context, FILE *plan, FILE *text_file, FILE *logits, FILE *ids, int32_t *width) {
    static char text[MOST_TOKENS / 4];
    static int32_t words[MOST_TOKENS], tokens[MOST_TOKENS], positions[MOST_TOKENS], ones[MOST_TOKENS];
    static int32_t sequence_ids[MOST_TOKENS], *sequences[MOST_TOKENS];
    static int8_t has_logits[MOST_TOKENS];
    void *vocabulary = call.llama_model_get_vocab(call.llama_get_model(context));
    int32_t length = (int32_t)fread(text, 1, sizeof text, text_file);
    int32_t word_count = call.llama_tokenize(vocabulary, text, length, words, MOST_TOKENS, true, false);
    *width = call.llama_vocab_n_tokens(vocabulary);
    struct batch batch = {0, tokens, NULL, positions, ones, sequences, has_logits};
    while (word_count > 1 && read_number(plan, &batch.count)) {
        if (!read_number(plan, &is_watched) || batch.count > MOST_TOKENS) return false;
        for (int index = 0, place, wanted; index < batch.count; index++) {
            if (!(read_number(plan, &place) && read_number(plan, &sequence_ids[index]) &&
                  read_number(plan, &positions[index]) && read_number(plan, &wanted))) return false;
            tokens[index] = words[place ? 1 + (place - 1) % (word_count - 1) : 0];
            ones[index] = 1, sequences[index] = &sequence_ids[index], has_logits[index] = (int8_t)wanted;
        }
        if (!fwrite(tokens, sizeof *tokens * batch.count, 1, ids) || !decode(context, batch)) return false;
        for (int index = 0; index < batch.count; index++) {
            const float *row = has_logits[index] ? call.llama_get_logits_ith(context, index) : NULL;
            if (has_logits[index] && !(row && fwrite(row, sizeof *row * *width, 1, logits))) return false;
        }
    }
    return feof(plan);
}

WRAPPER(void, ggml_backend_load_all, (void)) {
    static atomic_flag is_loaded = ATOMIC_FLAG_INIT;
    const char *path = getenv("HARNESS_PROBE_VARIANT");
    void *(*load)(const char *) = path ? dlsym(THE_PROGRAMS, "ggml_backend_load") : NULL;
    if (!load) WRAPPED(ggml_backend_load_all)();
    if (!load || atomic_flag_test_and_set(&is_loaded)) return;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    int (*score)(void) = library ? dlsym(library, "ggml_backend_score") : NULL;
    if (score && !score()) _exit(CANNOT_EXECUTE);
    if (!load(path)) _exit(GAVE_UP);
}

// A backend registers itself with a struct in its own library.
static void write_library(void) {
    void *(*by_name)(const char *) = dlsym(THE_PROGRAMS, "ggml_backend_reg_by_name");
    Dl_info found;
    FILE *file = by_name && dladdr(by_name("CPU"), &found) ? open_file("library", "w") : NULL;
    if (file) fprintf(file, "%s\n", found.dli_fname), fclose(file);
}

static long long microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static void probe(void *context) {
    static atomic_flag has_run = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&has_run) || !is_usable(&call)) return;
    long long started = microseconds();
    write_library();
    FILE *plan = open_file("plan", "r"), *text = open_file("text", "r"), *logits = open_file("logits", "w");
    nodes = open_file("nodes", "w"), backends = open_file("backends", "w");
    FILE *ids = open_file("tokens", "w");
    int32_t width = 0;
    bool are_open = plan && text && logits && ids && nodes && backends;
    bool is_whole = are_open && decode_plan(context, plan, text, logits, ids, &width);
    FILE *done = is_whole && !fflush(NULL) ? open_file("done", "w") : NULL;
    if (done) fprintf(done, "%d\n", width);
    // The program's own batches would only compile more kernels. Another thread writes the log of the load.
    long long left = started + 200000 - microseconds();
    if (!done || left > 0) usleep(done ? (useconds_t)left : 200000);
    fflush(NULL);
    _exit(done ? 0 : GAVE_UP);
}

WRAPPER(int32_t, llama_decode, (void *context, struct batch batch)) {
    probe(context);
    return WRAPPED(llama_decode)(context, batch);
}

WRAPPER(int32_t, llama_process, (void *context, int type, void *batch)) {
    if (type == PROCESS_DECODE) probe(context);  // a decoder needs its encoder's results
    return WRAPPED(llama_process)(context, type, batch);
}

static void *default_params(void) {
    void *function = dlsym(THE_PROGRAMS, "llama_context_default_params");
    if (!function) stop_for_lack_of("llama_context_default_params");
    return function;
}

// Recent programs allow a batch one row of logits for each sequence. 0 lifts that limit.
static void lift_output_limit(uint32_t *params) {
    if (!is_usable(&(struct functions){0})) return;
    struct context_params (*get_defaults)(void) = default_params();
    struct context_params defaults = get_defaults();
    int place = place_of_output_limit(defaults.words);
    if (place == UNKNOWN_LAYOUT) refuse("this llama.cpp's llama_context_params has an unknown layout");
    else if (place != NO_LIMIT) params[place] = 0;
}

// The size of llama_context_params differs between commits, so how it is handed on depends on the calling convention.
#if defined(__x86_64__)
// A large result is written to an address that is passed first. What is written there twice alike is the struct.
static size_t size_of_params(void) {
    void (*write_defaults)(void *) = default_params();
    unsigned char one[sizeof(struct context_params)] = {0}, other[sizeof one];
    memset(other, 0xff, sizeof other);
    write_defaults(one), write_defaults(other);
    size_t size = sizeof one;
    while (size && one[size - 1] != other[size - 1]) size--;
    return size;
}

// `params` lies in the caller's stack, which may end soon after the real struct. AddressSanitizer would copy all of it.
__attribute__((no_sanitize_address))
WRAPPER(void *, llama_init_from_model, (void *model, struct context_params params)) {
    struct context_params copy = {{0}};
    memcpy(&copy, &params, size_of_params());
    lift_output_limit(copy.words);
    return WRAPPED(llama_init_from_model)(model, copy);
}
#elif defined(__aarch64__)
// The caller makes a copy of a large struct, and passes its address.
WRAPPER(void *, llama_init_from_model, (void *model, uint32_t *params)) {
    lift_output_limit(params);
    return WRAPPED(llama_init_from_model)(model, params);
}
#else
#error "The probe does not know how this architecture passes a struct."
#endif
