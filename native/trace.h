// The tracer: it reports each model that a program loads, and where each graph runs.
// docs/explanation/placement.md has the format.
// It only reads, after ggml's own function has returned, and it prints nothing.
#pragma once

#include "ggml_layout.h"

#include <stdio.h>

// The functions of ggml that the tracer calls, as (result, name, parameters). Older commits return `int` where newer
// ones return `int64_t`, so those results are read as `int`.
#define GGML_FUNCTIONS(X)                                                       \
    X(int, gguf_get_n_tensors, (const void *))                                  \
    X(const char *, gguf_get_tensor_name, (const void *, int64_t))              \
    X(struct tensor *, ggml_get_first_tensor, (const void *))                   \
    X(struct tensor *, ggml_get_next_tensor, (const void *, struct tensor *))   \
    X(size_t, ggml_nbytes, (const struct tensor *))                             \
    X(const char *, ggml_op_name, (int))                                        \
    X(const char *, ggml_op_desc, (const struct tensor *))                      \
    X(int, ggml_graph_n_nodes, (void *))                                        \
    X(struct tensor **, ggml_graph_nodes, (void *))                             \
    X(void *, ggml_backend_sched_get_tensor_backend, (void *, struct tensor *)) \
    X(const char *, ggml_backend_name, (void *))                                \
    X(const char *, ggml_backend_buffer_name, (void *))                         \
    X(int, ggml_backend_buffer_get_usage, (void *))                             \
    X(void *, ggml_backend_buffer_get_type, (void *))                           \
    X(void *, ggml_backend_buft_get_device, (void *))                           \
    X(const char *, ggml_backend_dev_name, (void *))                            \
    X(const char *, ggml_backend_dev_description, (void *))

struct api {
#define FIELD(result, name, parameters) result(*name) parameters;
    GGML_FUNCTIONS(FIELD)
    const struct ggml *ggml;
    bool is_usable;
    struct api *next;
};

enum { MODEL_ID = 40 };

// trace_output.c

// Returns the functions of the caller's ggml, or NULL if it is not traced. Call it before `lock`.
const struct api *api_of(const void *caller);

// Guards all that threads share, and keeps errno. Returns false if this thread holds the lock already, as when a
// signal's handler calls exit.
bool lock(void);

// Releases the lock, and then waits for the examinations that were asked for under it.
void unlock(void);

// Lines of JSON that are appended to the trace together. `begin_lines` returns false if there is no memory.
struct lines {
    FILE *file;
    char *text;
    size_t size;
};
bool begin_lines(struct lines *lines);
void append_lines(struct lines *lines);
void write_string(FILE *file, const char *before, const char *text);

// Tell the harness that something is missing from the trace. Without a reason, it could not be written.
void mark_incomplete(void);
void mark_incomplete_because(const char *why);

// Has `watch` examine this process at `unlock`. Under `verify`, nobody listens. It needs the lock.
void ask_for_examination(const char *model);

static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 32;
}

static inline uint64_t mix_text(uint64_t hash, const char *text) {
    while (*text) hash = mix(hash, (unsigned char)*text++);
    return mix(hash, 256);
}

// trace_models.c

// Returns the id of the model whose weights are in the buffer, or NULL. It needs the lock.
const char *model_in(const void *buffer);

// Reports the weights of loads that have not ended yet. It needs the lock.
void report_open_loads(void);

// Changes whenever weights come or go, since their addresses are then used again.
uint64_t weights_version(void);
