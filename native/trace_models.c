// Which model each weight belongs to, and which buffer holds it.
//
// llama.cpp and mtmd keep a model's GGUF open while they load it. So the tensors that a thread places while it has a
// GGUF open, under names from that file, are that model's weights. Files that it opens and closes meanwhile are the
// model's shards. A look at a file's metadata places no tensors, and neither does a dry run for fitting.
//
// Only calls from one library to another are wrapped. Python's ctypes finds llama.cpp's functions past any wrapper.
#include "trace.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum { MOST_OPEN = 256, MOST_NAMES = 1 << 20 };

struct file {
    char *path;
    struct stat status;
};

// The weights in all buffers of one name, until they are reported.
struct group {
    char *buffer, *device, *description;
    bool is_slice;  // A tensor-parallel buffer holds a slice of each tensor on each of its devices.
    size_t bytes;
    struct lines tensors;
    struct group *next;
};

// An open GGUF. Its context is never read later: the program may free it past the wrapper.
struct load {
    const void *context;
    pthread_t thread;
    char id[MODEL_ID];  // Empty until it has weights.
    bool is_reported;
    char *folder;
    struct file *files;
    uint64_t *names;
    size_t file_count, name_count;
    struct group *groups;
};

static struct load *loads[MOST_OPEN];
static atomic_int load_count;
static struct owner {
    const void *buffer;
    char model[MODEL_ID];
} *owners;
static size_t owner_count;
static atomic_uint_fast64_t version;
// ggml calls some of the wrapped functions from others.
static _Thread_local int opening, allocating;

uint64_t weights_version(void) { return atomic_load(&version); }

// Adds items to the end of an array. Without memory, they are left out.
#define EXTEND(array, count, items, more)                                           \
    do {                                                                            \
        void *larger = realloc(array, ((count) + (more) + 1) * sizeof *(array));    \
        if (!larger) {                                                              \
            mark_incomplete();                                                      \
            break;                                                                  \
        }                                                                           \
        (array) = larger;                                                           \
        if ((more) > 0) memcpy((array) + (count), items, (more) * sizeof *(array)); \
        (count) += (more);                                                          \
    } while (0)

static struct owner *owner_of(const void *buffer) {
    for (size_t index = 0; index < owner_count; index++)
        if (owners[index].buffer == buffer) return &owners[index];
    return NULL;
}

const char *model_in(const void *buffer) {
    struct owner *owner = owner_of(buffer);
    return owner ? owner->model : NULL;
}

static void set_owner(const void *buffer, const struct load *load) {
    struct owner fresh = {.buffer = buffer}, *owner = owner_of(buffer);
    strcpy(fresh.model, load->id);
    if (owner) *owner = fresh;
    else EXTEND(owners, owner_count, &fresh, 1);
    atomic_fetch_add(&version, 1);
}

static void write_model(FILE *out, const struct load *load) {
    fprintf(out, "{\"load\":\"%s\",\"files\":[", load->id);
    for (size_t index = 0; index < load->file_count; index++) {
        const struct stat *status = &load->files[index].status;
        write_string(out, index ? ",{\"path\":" : "{\"path\":", load->files[index].path);
        fprintf(out, ",\"inode\":%llu,\"bytes\":%lld,\"modified\":%lld}", (unsigned long long)status->st_ino,
                (long long)status->st_size, status->st_mtim.tv_sec * 1000000000LL + status->st_mtim.tv_nsec);
    }
    write_string(out, "],\"cwd\":", load->folder);
    fputs("}\n", out);
}

static void write_group(FILE *out, const struct load *load, struct group *group) {
    if (ferror(group->tensors.file) | fclose(group->tensors.file)) mark_incomplete();
    write_string(out, "{\"weights\":", group->buffer);
    fprintf(out, ",\"bytes\":%zu,\"model\":\"%s\",\"slice\":%s", group->bytes, load->id,
            group->is_slice ? "true" : "false");
    write_string(out, ",\"device\":", group->device);
    write_string(out, ",\"description\":", group->description);
    fprintf(out, ",\"tensors\":[%s]}\n", group->tensors.size ? group->tensors.text + 1 : "");
}

static void report(struct load *load) {
    struct lines lines;
    if (!load->groups || !begin_lines(&lines)) return;
    if (!load->is_reported) write_model(lines.file, load);
    load->is_reported = true;
    for (struct group *group; (group = load->groups); free(group)) {
        load->groups = group->next;
        write_group(lines.file, load, group);
        free(group->tensors.text), free(group->buffer), free(group->device), free(group->description);
    }
    append_lines(&lines);
    ask_for_examination(load->id);
}

void report_open_loads(void) {
    for (int index = 0; index < load_count; index++) report(loads[index]);
}

static struct load *innermost_load(void) {
    for (int index = load_count; index-- > 0;)
        if (pthread_equal(loads[index]->thread, pthread_self())) return loads[index];
    return NULL;
}

static void add_shard(struct load *model, struct load *shard) {
    if (!shard->file_count || model->name_count > MOST_NAMES) return;
    for (size_t index = 0; index < model->file_count; index++)
        if (strcmp(model->files[index].path, shard->files->path) == 0) return;
    EXTEND(model->names, model->name_count, shard->names, shard->name_count);
    EXTEND(model->files, model->file_count, shard->files, 1);
    shard->files->path = NULL;
}

static void end_load(int index) {
    struct load *load = loads[index];
    report(load);
    memmove(&loads[index], &loads[index + 1], (--load_count - index) * sizeof *loads);
    struct load *outer = innermost_load();
    if (outer && !*load->id && pthread_equal(load->thread, outer->thread)) add_shard(outer, load);
    for (size_t each = 0; each < load->file_count; each++) free(load->files[each].path);
    free(load->files), free(load->names), free(load->folder), free(load);
}

static void end_load_of(const void *context) {
    for (int index = load_count; index-- > 0;)
        if (loads[index]->context == context) end_load(index);
}

// `path` is empty for a GGUF that is not read from a named file.
static void begin_load(const void *caller, const void *context, const char *path) {
    const struct api *api = context && !opening ? api_of(caller) : NULL;
    if (!api || !lock()) return;
    end_load_of(context);
    if (load_count == MOST_OPEN) end_load(0);
    struct load *load = calloc(1, sizeof *load);
    struct file file = {.path = strdup(path)};
    if (load && file.path) {
        *load = (struct load){.context = context, .thread = pthread_self(), .folder = getcwd(NULL, 0)};
        STAT(path, &file.status);
        EXTEND(load->files, load->file_count, &file, 1);
        for (int index = 0, count = api->gguf_get_n_tensors(context); index < count; index++) {
            uint64_t name = mix_text(0, api->gguf_get_tensor_name(context, index));
            EXTEND(load->names, load->name_count, &name, 1);
        }
        loads[load_count++] = load;
    } else {
        free(load), free(file.path);
        mark_incomplete();
    }
    unlock();
}

static bool is_from_file(const struct load *load, const struct tensor *tensor) {
    uint64_t name = mix_text(0, tensor->name);
    for (size_t index = 0; index < load->name_count; index++)
        if (load->names[index] == name) return true;
    return false;
}

static struct group *group_for(const struct api *api, struct load *load, void *buffer) {
    const char *name = api->ggml_backend_buffer_name(buffer);
    bool is_slice = allocating > 0;
    struct group **place = &load->groups, *group;
    for (; (group = *place); place = &group->next)
        if (strcmp(group->buffer, name) == 0 && group->is_slice == is_slice) return group;
    if (!(group = calloc(1, sizeof *group))) return NULL;
    if (!(group->buffer = strdup(name)) || !begin_lines(&group->tensors)) return free(group->buffer), free(group), NULL;
    void *device = api->ggml_backend_buft_get_device(api->ggml_backend_buffer_get_type(buffer));
    group->device = device ? strdup(api->ggml_backend_dev_name(device)) : NULL;
    group->description = device ? strdup(api->ggml_backend_dev_description(device)) : NULL;
    group->is_slice = is_slice;
    return *place = group;
}

static void add_weight(const struct api *api, struct load *load, const struct tensor *tensor) {
    if (!tensor->buffer || tensor->view_src) return;
    if (!*load->id) {
        // A pid alone does not tell processes apart: exec keeps it, and the system uses it again.
        struct timespec now;
        static unsigned count;
        clock_gettime(CLOCK_MONOTONIC, &now);
        snprintf(load->id, MODEL_ID, "%d-%x-%llx", (int)getpid(), ++count, now.tv_sec * 1000000000LL + now.tv_nsec);
    }
    struct group *group = group_for(api, load, tensor->buffer);
    if (!group) return mark_incomplete();
    size_t bytes = api->ggml_nbytes(tensor);
    group->bytes += bytes;
    write_string(group->tensors.file, ",[", tensor->name);
    fprintf(group->tensors.file, ",%zu]", bytes);
    set_owner(tensor->buffer, load);
}

// A C++ exception may pass through a wrapper. The count must then go down all the same.
static void count_down(int **counter) { --**counter; }
#define NESTED(counter, call)                                           \
    __extension__({                                                     \
        __attribute__((cleanup(count_down))) int *counted = &(counter); \
        ++*counted;                                                     \
        call;                                                           \
    })

WRAPPER(void *, gguf_init_from_file, (const char *path, struct gguf_params params)) {
    void *context = NESTED(opening, WRAPPED(gguf_init_from_file)(path, params));
    begin_load(CALLER, context, path);
    return context;
}

WRAPPER(void *, gguf_init_from_file_ptr, (FILE *file, struct gguf_params params)) {
    void *context = NESTED(opening, WRAPPED(gguf_init_from_file_ptr)(file, params));
    if (!context || opening) return context;
    int saved = errno;
    char path[PATH_MAX] = "";
#ifdef __APPLE__
    if (fcntl(fileno(file), F_GETPATH, path) < 0) *path = 0;
#else
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fileno(file));
    if (readlink(link, path, sizeof path - 1) < 0) *path = 0;
#endif
    errno = saved;
    begin_load(CALLER, context, path);
    return context;
}

WRAPPER(void *, gguf_init_from_buffer, (const void *data, size_t size, struct gguf_params params)) {
    void *context = NESTED(opening, WRAPPED(gguf_init_from_buffer)(data, size, params));
    begin_load(CALLER, context, "");
    return context;
}

WRAPPER(void, gguf_free, (void *context)) {
    if (load_count && lock()) {
        end_load_of(context);
        unlock();
    }
    WRAPPED(gguf_free)(context);
}

// Weights that are copied into a buffer.
WRAPPER(void *, ggml_backend_alloc_ctx_tensors_from_buft, (void *context, void *type)) {
    void *buffer = NESTED(allocating, WRAPPED(ggml_backend_alloc_ctx_tensors_from_buft)(context, type));
    const struct api *api = api_of(CALLER);
    if (!buffer || !api || !load_count || !lock()) return buffer;
    struct load *load = innermost_load();
    struct tensor *first = load ? api->ggml_get_first_tensor(context) : NULL, *known = first;
    while (known && !is_from_file(load, known)) known = api->ggml_get_next_tensor(context, known);
    // Beside the file's tensors are those that the loader derives from them.
    for (struct tensor *each = known ? first : NULL; each; each = api->ggml_get_next_tensor(context, each))
        add_weight(api, load, each);
    unlock();
    return buffer;
}

// Weights that stay in the mapped file.
WRAPPER(int, ggml_backend_tensor_alloc, (void *buffer, struct tensor *tensor, void *address)) {
    int status = WRAPPED(ggml_backend_tensor_alloc)(buffer, tensor, address);
    const struct api *api = load_count && !allocating ? api_of(CALLER) : NULL;
    if (!api || !lock()) return status;
    struct load *load = innermost_load();
    if (load && is_from_file(load, tensor)) add_weight(api, load, tensor);
    unlock();
    return status;
}

WRAPPER(void, ggml_backend_buffer_free, (void *buffer)) {
    if (lock()) {
        struct owner *owner = owner_of(buffer);
        if (owner) *owner = owners[--owner_count];
        atomic_fetch_add(&version, 1);
        unlock();
    }
    WRAPPED(ggml_backend_buffer_free)(buffer);
}
