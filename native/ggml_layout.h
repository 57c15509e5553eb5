// What a preloaded library needs of ggml, without ggml's headers: the program may use any commit.
// Include this first, since it chooses the C library's features.
#pragma once

#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The libraries are also preloaded in images that are older than this host, so they ask glibc for nothing after 2.17.
// A quick test holds them to that. These functions had their oldest versions in libdl, which CMakeLists.txt names.
#if defined(__GLIBC__) && (defined(__x86_64__) || defined(__aarch64__))
#ifdef __x86_64__
#define OLDEST(name) __asm__(".symver " #name ", " #name "@GLIBC_2.2.5")
#else
#define OLDEST(name) __asm__(".symver " #name ", " #name "@GLIBC_2.17")
#endif
OLDEST(dladdr); OLDEST(dlclose); OLDEST(dlerror); OLDEST(dlopen); OLDEST(dlsym);
#define STAT(path, status) syscall(SYS_newfstatat, AT_FDCWD, path, status, 0)
#define FSTAT(descriptor, status) syscall(SYS_fstat, descriptor, status)
#include <fcntl.h>
#include <sys/syscall.h>
#else
#define STAT stat
#define FSTAT fstat
#endif

// tests/real/test_native_layouts.py holds these numbers and structs to the headers of each pin.
enum { TENSOR_DIMS = 4, TENSOR_SOURCES = 10, TENSOR_NAME = 64 };
enum { F32, F16 };
enum { USAGE_WEIGHTS = 1 };
enum { FLAG_COMPUTE = 16 };  // Recent graphs hold branches that do not run, and mark the nodes that do.

struct init_params {
    size_t size;
    void *memory;
    bool no_alloc;
};

struct gguf_params {
    bool no_alloc;
    void **context;
};

// `struct ggml_tensor` since October 2024. Read no field while `unusable` is set in the tensor's `struct ggml`.
// The numbers in `type` and `op` change between commits: ask ggml_type_name, ggml_op_name and ggml_op_desc.
struct tensor {
    int type;
    void *buffer;
    int64_t ne[TENSOR_DIMS];
    size_t nb[TENSOR_DIMS];
    int op;
    int32_t op_params[16];
    int32_t flags;
    struct tensor *src[TENSOR_SOURCES];
    struct tensor *view_src;
    size_t view_offs;
    void *data;
    char name[TENSOR_NAME];
};

// One copy of libggml-base. A process can hold several, as with two Python wheels. Each stays loaded once it was seen.
struct ggml {
    void *handle;
    const char *path;
    const char *unusable;  // Why its tensors must not be read, or NULL.
    struct ggml *next;
};

// Returns the ggml that the code at `caller` is linked to, also if it was opened with RTLD_LOCAL, or NULL.
// Pass CALLER from a wrapper. Only a thread's first call from each place is slow.
const struct ggml *ggml_of(const void *caller);

// Returns ggml's own function of that name, or NULL. It is slow: keep the result.
void *ggml_function(const struct ggml *ggml, const char *name);

// Ends the program as the loader does when a function is missing, with a message that names the function.
__attribute__((noreturn)) void stop_for_lack_of(const char *name);

// Returns the function that `caller` would have reached without this library: another wrapper, or ggml's own. If there
// is none, it stops the program: one that looks for an optional function finds the wrapper, and calls it.
// `name` must be a string literal. Only a thread's first call from each place is slow.
void *ggml_wrapped(const void *caller, const char *name);

#define CALLER __builtin_return_address(0)

// WRAPPER(int, name, (void *a)) { ... WRAPPED(name)(a) ... } takes the place of ggml's function `name`.
#ifdef __APPLE__
// dyld replaces the second function of each pair in this section with the first, in every image but this one.
#define WRAPPER(result, name, parameters)                                                   \
    extern result name parameters __attribute__((weak_import));                             \
    static result wrapper_##name parameters;                                                \
    __attribute__((used, section("__DATA,__interpose"))) static const void *pair_##name[] = \
        {(const void *)wrapper_##name, (const void *)name};                                 \
    static result wrapper_##name parameters
#define WRAPPED(name) name
#else
#define WRAPPER(result, name, parameters) __attribute__((visibility("default"))) result name parameters
#define WRAPPED(name) ((__typeof__(&name))ggml_wrapped(CALLER, #name))
#endif
