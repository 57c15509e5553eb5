// On macOS, keeps the tracer from the system's own programs, as System Integrity Protection does where it is on.
// Without it, dyld aborts such a program: it is built for arm64e, which a library of ours cannot be loaded as.
// This may run between fork and exec, so it allocates nothing.
#include "ggml_layout.h"

#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

// Whether a program, or the interpreter of a script, belongs to the system. system/native.py has the same rule.
static bool is_the_systems(const char *path) {
    char line[512] = "", real[PATH_MAX];
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor >= 0 && read(descriptor, line, sizeof line - 1) > 2 && starts_with(line, "#!")) {
        char *interpreter = line + 2 + strspn(line + 2, " \t");
        interpreter[strcspn(interpreter, " \t\r\n")] = 0;
        path = interpreter;
    }
    if (descriptor >= 0) close(descriptor);
    if (!realpath(path, real) || starts_with(real, "/usr/local/")) return false;
    return starts_with(real, "/bin/") || starts_with(real, "/sbin/") || starts_with(real, "/usr/") ||
           starts_with(real, "/System/");
}

static size_t count_of(char *const *variables) {
    size_t count = 0;
    while (variables && variables[count]) count++;
    return count;
}

static char *const *for_program(const char *path, char *const *variables, char **kept) {
    if (!variables || !is_the_systems(path)) return variables;
    char **next = kept;
    for (; *variables; variables++)
        if (!starts_with(*variables, "DYLD_INSERT_LIBRARIES=")) *next++ = *variables;
    *next = NULL;
    return kept;
}

WRAPPER(int, execve, (const char *path, char *const *words, char *const *variables)) {
    char *kept[count_of(variables) + 1];
    return WRAPPED(execve)(path, words, for_program(path, variables, kept));
}

WRAPPER(int, posix_spawn, (pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                           const posix_spawnattr_t *attributes, char *const *words, char *const *variables)) {
    char *kept[count_of(variables) + 1];
    return WRAPPED(posix_spawn)(pid, path, actions, attributes, words, for_program(path, variables, kept));
}
