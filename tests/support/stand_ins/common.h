/* What the stand-ins for llama.cpp's programs share. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "settings.h" /* generated: CAPTURES, PYTHON, SERVER_SCRIPT, DEFAULT_LOG and DEFAULT_REPLY */

#ifndef COMMIT
#define COMMIT "f5e6915" /* the commit that the captures came from */
#endif

static inline void die(const char *what) {
    perror(what);
    exit(1);
}

static inline int has_flag(char **argv, const char *flag) {
    while (*++argv)
        if (!strcmp(*argv, flag)) return 1;
    return 0;
}

/* Return the last value given for either spelling of a flag. */
static inline const char *option(char **argv, const char *flag, const char *alias, const char *fallback) {
    for (argv++; argv[0] && argv[1]; argv++)
        if (!strcmp(*argv, flag) || !strcmp(*argv, alias)) fallback = argv[1];
    return fallback;
}

static inline const char *setting(const char *variable, const char *fallback) {
    const char *value = getenv(variable);
    return value ? value : fallback;
}

/* Return the name of the log to replay. Unless a test names one, the arguments decide, as in the real programs. */
static inline const char *choose_log(char **argv) {
    const char *named = setting("STAND_IN_LOG", DEFAULT_LOG), *layers = option(argv, "-ngl", "--gpu-layers", NULL);
    if (*named) return named;
    if (!layers) return "cpu";
    return strcmp(layers, "0") && strcmp(option(argv, "-dev", "--device", ""), "none") ? "software" : "fallback";
}

/* Map the model, so that the process lists the file as a real one does. */
static inline void map_model(const char *path) {
    int file = open(path, O_RDONLY);
    if (file < 0 || mmap(NULL, 1, PROT_READ, MAP_SHARED, file, 0) == MAP_FAILED) die(path);
    close(file);
}

/* Return the text of a captured file. */
static inline char *read_capture(const char *name, const char *suffix) {
    char path[4096], *text = NULL;
    size_t size = 0;
    snprintf(path, sizeof path, "%s/%s%s", CAPTURES, name, suffix);
    FILE *file = fopen(path, "r");
    if (!file || getdelim(&text, &size, '\0', file) < 0) die(path);
    fclose(file);
    return text;
}

static inline void put_json(FILE *stream, const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        fprintf(stream, *at < ' ' ? "\\u%04x" : strchr("\"\\", *at) ? "\\%c" : "%c", *at);
}

/* Print a captured log, with this run's values for its placeholders. */
static inline void replay(FILE *stream, const char *name, const char *suffix, const char *model) {
    const char *text = read_capture(name, suffix), *at;
    while ((at = strchr(text, '@'))) {
        fwrite(text, 1, at - text, stream);
        if (!strncmp(at, "@MODEL@", 7) && strstr(suffix, ".jsonl"))
            put_json(stream, model), text = at + 7;
        else if (!strncmp(at, "@MODEL@", 7))
            fputs(model, stream), text = at + 7;
        else if (!strncmp(at, "@COMMIT@", 8))
            fputs(COMMIT, stream), text = at + 8;
        else if (!strncmp(at, "@SPLITS@", 8))
            fputs(setting("STAND_IN_SPLITS", "2"), stream), text = at + 8;
        else
            fputc('@', stream), text = at + 1;
    }
    fputs(text, stream);
    fflush(stream);
}

/* Answer --help and --list-devices, which end the program. */
static inline void answer_queries(char **argv, const char *program) {
    if (has_flag(argv, "--help"))
        fputs(read_capture(program, "-help.txt"), stdout);
    else if (has_flag(argv, "--list-devices"))
        fputs(read_capture("devices", ".txt"), stdout);
    else
        return;
    exit(0);
}
