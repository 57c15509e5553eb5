// What the probe needs of llama.h. tests/real/test_native_layouts.py holds it to the headers of each pin.
#pragma once

#include "ggml_layout.h"

#include <string.h>

enum { PROCESS_DECODE = 1 };

struct batch {
    int32_t count, *tokens;
    float *embeddings;
    int32_t *positions, *sequence_counts, **sequences;
    int8_t *has_logits;
};

// Room for any llama_context_params. Only the start of it may be the program's.
struct context_params {
    uint32_t words[1024];
};

enum { NO_LIMIT = -1, UNKNOWN_LAYOUT = -2 };

// Returns which word of llama_context_params is n_outputs_max. A layout is known by its defaults, from n_seq_max to
// n_threads_batch: a field that is added before or among those changes them.
static inline int place_of_output_limit(const uint32_t *defaults) {
    enum { N_SEQ_MAX = 3 };
    static const struct {
        int count;
        uint32_t words[6];
        int place;
    } layouts[] = {
        {3, {1, 4, 4}, NO_LIMIT},
        {4, {1, 0, 4, 4}, NO_LIMIT},  // with n_rs_seq
        {5, {1, 0, 0, 4, 4}, 5},      // and n_outputs_max
        {6, {1, 0, 0, 1, 4, 4}, 5},   // and n_outputs_max_per_seq
    };
    for (size_t index = 0; index < sizeof layouts / sizeof *layouts; index++)
        if (memcmp(defaults + N_SEQ_MAX, layouts[index].words, layouts[index].count * sizeof *defaults) == 0)
            return layouts[index].place;
    return UNKNOWN_LAYOUT;
}
