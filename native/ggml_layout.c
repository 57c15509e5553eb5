// Finds ggml in the process, and checks that `struct tensor` describes its tensors.
// Nothing here takes a lock: a thread may be inside dlopen, whose own lock would then deadlock with ours.
#include "ggml_layout.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#else
#include <link.h>
#endif

// Every ggml has this function, and no preloaded library wraps it.
static const char LANDMARK[] = "ggml_tensor_overhead";
static _Atomic(struct ggml *) known;

void *ggml_function(const struct ggml *ggml, const char *name) {
    void *function = dlsym(ggml->handle, name);
    if (!function) dlerror();  // The program must not find our error there.
    return function;
}

// Has ggml make a few tensors, and looks for what it was told in each field.
static const char *check_layout(const struct ggml *ggml) {
    size_t (*overhead)(void) = ggml_function(ggml, LANDMARK);
    void *(*init)(struct init_params) = ggml_function(ggml, "ggml_init");
    void (*release)(void *) = ggml_function(ggml, "ggml_free");
    struct tensor *(*new_4d)(void *, int, int64_t, int64_t, int64_t, int64_t) = ggml_function(ggml, "ggml_new_tensor_4d");
    struct tensor *(*add)(void *, struct tensor *, struct tensor *) = ggml_function(ggml, "ggml_add");
    struct tensor *(*view)(void *, struct tensor *, int64_t, size_t) = ggml_function(ggml, "ggml_view_1d");
    const char *(*get_name)(const struct tensor *) = ggml_function(ggml, "ggml_get_name");
    void *(*get_data)(const struct tensor *) = ggml_function(ggml, "ggml_get_data");
    const char *(*op_name)(int) = ggml_function(ggml, "ggml_op_name");
    const char *(*op_desc)(const struct tensor *) = ggml_function(ggml, "ggml_op_desc");
    if (!(overhead && init && release && new_4d && add && view && get_name && get_data && op_name && op_desc))
        return "this ggml lacks functions that are needed to check the layout of its tensors";

    const char *unknown = "this ggml's tensors have an unknown layout";
    void *context = overhead() < sizeof(struct tensor) ? NULL : init((struct init_params){1 << 16, NULL, false});
    if (!context) return unknown;
    struct tensor *a = new_4d(context, F32, 2, 3, 5, 7), *b = new_4d(context, F32, 2, 3, 5, 7);
    struct tensor *half = new_4d(context, F16, 2, 1, 1, 1), *sum = add(context, a, b), *part = view(context, a, 4, 16);
    bool fits = a->type == F32 && half->type == F16 && !a->buffer && get_name(a) == a->name &&
                memcmp(a->ne, (int64_t[]){2, 3, 5, 7}, sizeof a->ne) == 0 &&
                memcmp(a->nb, (size_t[]){4, 8, 24, 120}, sizeof a->nb) == 0 &&
                sum->src[0] == a && sum->src[1] == b && !sum->src[2] && !sum->view_src &&
                part->view_src == a && part->view_offs == 16 && a->data == get_data(a) &&
                a->op == 0 && sum->op > 0 && sum->op < 8 && op_name(sum->op) == op_desc(sum);
    release(context);
    return fits ? NULL : unknown;
}

// A library that leads to ggml stays loaded, so that the addresses in it which threads remember stay its own.
static void *landmark_in(const char *path) {
    void *handle = path && *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *landmark = handle ? dlsym(handle, LANDMARK) : NULL;
    if (handle && !landmark) dlclose(handle);
    return landmark;
}

#ifdef __APPLE__
static char *loaded_file(unsigned index) {
    return index < _dyld_image_count() ? strdup(_dyld_get_image_name(index)) : NULL;
}
#else
struct search {
    unsigned left;
    char *path;
};

static int count_down(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    if (search->left--) return 0;
    search->path = strdup(info->dlpi_name ? info->dlpi_name : "");
    return 1;
}

static char *loaded_file(unsigned index) {
    struct search search = {index, NULL};
    dl_iterate_phdr(count_down, &search);
    return search.path;
}
#endif

static const char *file_at(const void *address) {
    Dl_info info;
    return address && dladdr(address, &info) && info.dli_fname ? info.dli_fname : "";
}

static unsigned load_order(const void *address) {
    unsigned index = 0;
    for (char *path; (path = loaded_file(index)); index++) {
        bool is_found = strcmp(path, file_at(address)) == 0;
        free(path);
        if (is_found) break;
    }
    return index;
}

// Searches as the loader did for the caller: the global scope of that time, then the caller's own dependencies.
static void *find_landmark(const void *caller) {
    void *landmark = dlsym(RTLD_DEFAULT, LANDMARK), *own = landmark_in(file_at(caller));
    if (own && own != landmark && (!landmark || load_order(own) < load_order(landmark))) landmark = own;
    // After a tail call, or behind another wrapper, the caller is not linked to ggml.
    char *path;
    for (unsigned index = 0; !landmark && (path = loaded_file(index)); index++) {
        landmark = landmark_in(path);
        free(path);
    }
    return landmark;
}

static const struct ggml *find_ggml(const void *caller) {
    Dl_info info;
    void *landmark = find_landmark(caller);
    if (!landmark || !dladdr(landmark, &info)) return NULL;
    void *handle = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) handle = dlopen(NULL, RTLD_LAZY);  // ggml is a part of the program itself.
    struct ggml *fresh = NULL, *first = atomic_load(&known);
    do {
        for (struct ggml *each = first; each; each = each->next)
            if (each->handle == handle) return free(fresh), each;
        if (!fresh) {
            if (!(fresh = calloc(1, sizeof *fresh))) return NULL;
            *fresh = (struct ggml){.handle = handle, .path = info.dli_fname};
            fresh->unusable = check_layout(fresh);
        }
        fresh->next = first;
    } while (!atomic_compare_exchange_strong(&known, &first, fresh));
    return fresh;
}

enum { PLACES = 32 };
static _Thread_local struct place {
    const void *caller;
    const char *name;
    const void *found;
} places[PLACES];
static _Thread_local unsigned places_seen;

static const void *recall(const void *caller, const char *name) {
    for (int index = 0; index < PLACES; index++)
        if (places[index].caller == caller && places[index].name == name) return places[index].found;
    return NULL;
}

static const void *remember(const void *caller, const char *name, const void *found) {
    dlerror();
    if (found) places[places_seen++ % PLACES] = (struct place){caller, name, found};
    return found;
}

const struct ggml *ggml_of(const void *caller) {
    const struct ggml *ggml = recall(caller, NULL);
    return ggml ? ggml : remember(caller, NULL, find_ggml(caller));
}

void stop_for_lack_of(const char *name) {
    fprintf(stderr, "llama-harness: symbol lookup error: this llama.cpp lacks %s, which the preloaded library "
                    "must call. Run the program without that library.\n", name);
    fflush(stderr);
    _exit(127);
}

void *ggml_wrapped(const void *caller, const char *name) {
    const void *function = recall(caller, name);
    if (function) return (void *)function;
    const struct ggml *ggml = ggml_of(caller);
    function = dlsym(RTLD_NEXT, name);
    // What comes next may be another copy of ggml, which only a wrapper is not.
    bool is_wrapper = function && strcmp(file_at(function), file_at(landmark_in(file_at(function)))) != 0;
    const void *own = ggml && !is_wrapper ? ggml_function(ggml, name) : NULL;
    if (!own && !function) stop_for_lack_of(name);
    return (void *)remember(caller, name, own ? own : function);
}
