// native/trace_graphs.c with a clock around it. For each graph it prints the nanoseconds of CPU time that the calling
// thread spent in the tracer, and not in ggml.
#include "trace.h"

#include <time.h>

static _Thread_local int (*wrapped)(void *, void *);
static _Thread_local long long in_ggml;

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int timed(void *scheduler, void *graph) {
    long long started = now();
    int status = wrapped(scheduler, graph);
    in_ggml = now() - started;
    return status;
}

#undef WRAPPED
#define WRAPPED(name) (wrapped = ggml_wrapped(CALLER, #name), timed)

// The tracer's wrapper is inlined, so that CALLER still is llama.cpp.
#undef WRAPPER
#define WRAPPER(result, name, parameters)                                           \
    __attribute__((always_inline)) static inline result traced_##name parameters;   \
    __attribute__((visibility("default"))) result name parameters {                 \
        long long started = now();                                                  \
        result status = traced_##name(scheduler, graph);                            \
        fprintf(stderr, "tracer: %lld ns\n", now() - started - in_ggml);            \
        return status;                                                              \
    }                                                                               \
    static inline result traced_##name parameters

#include "trace_graphs.c"
