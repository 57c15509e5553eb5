// The tracer's side of the folder that HARNESS_TRACE_FOLDER names. The harness makes its files:
//
//   trace       Lines are appended here, by every process.
//   not-loaded  Removed when the tracer is loaded.
//   complete    Removed when something is missing from the trace. Removing needs no space and no descriptor.
//   why         A link, made by the tracer, whose target is the reason for that. A failed write leaves none.
//   crashed     Gets a byte, the signal's number, when a process that `watch` has examined crashes.
//   socket      Where `watch` listens.
//
// No descriptor is kept between calls, since the program may close or reuse any.
#include "trace.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#ifndef LONGEST_WAIT_MS
#define LONGEST_WAIT_MS (120 * 1000)
#endif

enum { LARGEST_TRACE = 64 << 20, RETRY_MS = 10 };

static char trace_path[PATH_MAX], complete_path[PATH_MAX], why_path[PATH_MAX], crashed_path[PATH_MAX];
static struct sockaddr_un harness_address = {.sun_family = AF_UNIX};
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool is_inside, locked_for_fork;
static _Thread_local int program_errno;

// The examinations that the holder of the lock has asked for, in order.
static struct request {
    char model[MODEL_ID];
    struct request *next;
} *requests;

static void wait_for_harness(struct request *first);

bool lock(void) {
    if (is_inside) return false;
    is_inside = true;
    program_errno = errno;
    pthread_mutex_lock(&mutex);
    return true;
}

void unlock(void) {
    struct request *asked = requests;
    int saved = program_errno;
    requests = NULL;
    pthread_mutex_unlock(&mutex);
    is_inside = false;
    if (asked) wait_for_harness(asked);
    errno = saved;
}

static void before_fork(void) { locked_for_fork = lock(); }

static void after_fork(void) {
    if (locked_for_fork) unlock();
}

// This runs in every child of the program, also in a shell. The program may clear its environment later.
__attribute__((constructor)) static void start(void) {
    const char *folder = getenv("HARNESS_TRACE_FOLDER");
    if (!folder || strlen(folder) + sizeof "/socket" > sizeof harness_address.sun_path) return;
    int saved = errno;
    snprintf(trace_path, sizeof trace_path, "%s/not-loaded", folder);
    unlink(trace_path);
    snprintf(trace_path, sizeof trace_path, "%s/trace", folder);
    snprintf(complete_path, sizeof complete_path, "%s/complete", folder);
    snprintf(why_path, sizeof why_path, "%s/why", folder);
    snprintf(crashed_path, sizeof crashed_path, "%s/crashed", folder);
    snprintf(harness_address.sun_path, sizeof harness_address.sun_path, "%s/socket", folder);
    pthread_atfork(before_fork, after_fork, after_fork);
    errno = saved;
}

void mark_incomplete(void) { unlink(complete_path); }

void mark_incomplete_because(const char *why) {
    if (symlink(why, why_path)) {}  // The first reason stays.
    mark_incomplete();
}

bool begin_lines(struct lines *lines) {
    *lines = (struct lines){0};
    if (!(lines->file = open_memstream(&lines->text, &lines->size))) mark_incomplete();
    return lines->file;
}

// A write beyond the program's own limit on the size of files would end it with SIGXFSZ.
static bool has_room(int descriptor, size_t size) {
    struct stat status;
    struct rlimit limit;
    if (FSTAT(descriptor, &status) || getrlimit(RLIMIT_FSIZE, &limit)) return false;
    rlim_t end = (rlim_t)status.st_size + size;
    return end <= LARGEST_TRACE && end <= limit.rlim_cur;
}

// One write, so that the lines of several processes do not mix.
void append_lines(struct lines *lines) {
    bool is_whole = !ferror(lines->file);
    is_whole &= fclose(lines->file) == 0;
    int descriptor = is_whole ? open(trace_path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
    is_whole = descriptor >= 0 && has_room(descriptor, lines->size) &&
               write(descriptor, lines->text, lines->size) == (ssize_t)lines->size;
    if (descriptor >= 0) is_whole &= close(descriptor) == 0;
    if (!is_whole) mark_incomplete();
    free(lines->text);
    *lines = (struct lines){0};
}

void write_string(FILE *file, const char *before, const char *text) {
    fprintf(file, "%s\"", before);
    for (const unsigned char *next = (const unsigned char *)(text ? text : ""); *next; next++) {
        if (*next < ' ' || *next == '"' || *next == '\\') fprintf(file, "\\u%04x", *next);
        else fputc(*next, file);
    }
    fputc('"', file);
}

static int open_socket(void) {
#ifdef __APPLE__
    int descriptor = socket(AF_UNIX, SOCK_STREAM, 0);
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    fcntl(descriptor, F_SETFL, O_NONBLOCK);
    return descriptor;
#else
    return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
#endif
}

// The handler has been reset, so the signal ends the process as soon as this returns.
static void report_crash(int number) {
    unsigned char byte = (unsigned char)number;
    int descriptor = open(crashed_path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (descriptor < 0 || write(descriptor, &byte, 1) != 1) mark_incomplete();
    raise(number);
}

// Only a process's parent learns how it ended, and a shell or a pool of workers may not tell. A handler that the
// program has set is left alone.
static void report_crashes(void) {
    static const int crashes[] = {SIGSEGV, SIGABRT, SIGBUS, SIGILL, SIGFPE};
    struct sigaction ours = {.sa_handler = report_crash, .sa_flags = SA_RESETHAND | SA_ONSTACK}, current;
    for (size_t index = 0; index < sizeof crashes / sizeof *crashes; index++)
        if (!sigaction(crashes[index], NULL, &current) && current.sa_handler == SIG_DFL)
            sigaction(crashes[index], &ours, NULL);
}

void ask_for_examination(const char *model) {
    struct request **last = &requests;
    while (*last) last = &(*last)->next;
    if (!(*last = calloc(1, sizeof **last))) return mark_incomplete();
    snprintf((*last)->model, MODEL_ID, "%s", model);
}

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000 + now.tv_nsec / 1000000;
}

// Returns false if the deadline passed. The harness answers by closing the connection, as it also does if it is killed.
static bool call_harness(int descriptor, const char *model, int64_t deadline) {
    while (connect(descriptor, (struct sockaddr *)&harness_address, sizeof harness_address)) {
        if (errno != EAGAIN) return true;  // Nobody listens. EAGAIN is a full queue of callers.
        if (now_ms() >= deadline) return false;
        poll(NULL, 0, RETRY_MS);
    }
    if (send(descriptor, model, strlen(model) + 1, MSG_NOSIGNAL) <= 0) return true;
    report_crashes();
    struct pollfd answer = {.fd = descriptor, .events = POLLIN};
    for (int64_t left; (left = deadline - now_ms()) > 0;)
        if (poll(&answer, 1, (int)left) > 0) return true;
    return false;
}

static void wait_for_harness(struct request *first) {
    int64_t deadline = now_ms() + LONGEST_WAIT_MS;
    for (struct request *each; (each = first); free(each)) {
        first = each->next;
        int descriptor = open_socket();
        if (descriptor < 0) continue;
        if (!call_harness(descriptor, each->model, deadline))
            mark_incomplete_because("the program went on unexamined, since `watch` did not answer within two minutes");
        close(descriptor);
    }
}

static void report_unusable(const struct ggml *ggml, const char *why) {
    struct lines lines;
    if (!begin_lines(&lines)) return;
    write_string(lines.file, "{\"unusable\":", why);
    write_string(lines.file, ",\"path\":", ggml->path);
    fputs("}\n", lines.file);
    append_lines(&lines);
}

static struct api *resolve(const struct ggml *ggml) {
    struct api *api = calloc(1, sizeof *api);
    if (!api) return NULL;
    const char *why = ggml->unusable;
#define RESOLVE(result, name, parameters) \
    if (!(api->name = ggml_function(ggml, #name)) && !why) why = "this ggml lacks " #name;
    GGML_FUNCTIONS(RESOLVE)
    api->ggml = ggml;
    api->is_usable = !why;
    if (why) report_unusable(ggml, why);
    return api;
}

const struct api *api_of(const void *caller) {
    static _Atomic(struct api *) known;
    if (!*trace_path || is_inside) return NULL;
    int saved = errno;
    const struct ggml *ggml = ggml_of(caller);
    struct api *api = atomic_load(&known);
    while (api && api->ggml != ggml) api = api->next;
    // Two threads may both add the same ggml, which does no harm.
    if (!api && ggml && (api = resolve(ggml)))
        while (!atomic_compare_exchange_weak(&known, &api->next, api)) continue;
    if (!api) mark_incomplete();
    errno = saved;
    return api && api->is_usable ? api : NULL;
}
