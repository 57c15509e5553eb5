/* A stand-in for llama-cli: replays a captured log, replies on the terminal, and waits for /exit. */
#include "common.h"

static void put_json(const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        printf(*at < ' ' ? "\\u%04x" : strchr("\"\\", *at) ? "\\%c" : "%c", *at);
}

/* Print a captured log in JSON lines, with this run's values for its placeholders. */
static void replay(const char *name, const char *suffix, const char *model) {
    for (const char *at = read_capture(name, suffix); *at;) {
        if (!strncmp(at, "@MODEL@", 7))
            put_json(model), at += 7;
        else if (!strncmp(at, "@COMMIT@", 8))
            put_json(COMMIT), at += 8;
        else
            putchar(*at++);
    }
    fflush(stdout);
}

int main(int argc, char **argv) {
    (void)argc;
    answer_queries(argv, "cli");
    const char *model = option(argv, "-m", "--model", ""), *prompt = option(argv, "-p", "--prompt", "");
    const char *transcript = option(argv, "-o", "--output-file", "/dev/null");
    const char *log = choose_log(argv), *reply = setting("STAND_IN_REPLY", DEFAULT_REPLY);
    map_model(model);
    replay(log, "-run.jsonl", model);

    FILE *file = fopen(transcript, "w");
    if (!file) die(transcript);
    int sent = (int)strlen(prompt);
    if (sent && prompt[sent - 1] == '\n') sent--;
    fprintf(file, "User:\n%.*s\n\nAssistant:\n%s\n\n", sent, prompt, reply);
    fclose(file);

    FILE *screen = fopen("/dev/tty", "w");
    if (!screen) die("/dev/tty");
    fprintf(screen, "\nbuild      : b1-%s\nmodel      : %s\n\n> %s\n%s\n\n> ", COMMIT, model, prompt, reply);
    fflush(screen);
    char line[256];
    while (fgets(line, sizeof line, stdin) && strncmp(line, "/exit", 5)) continue;
    fputs("\nExiting...\n", screen);
    replay(log, "-exit.jsonl", model);
    return atoi(setting("STAND_IN_STATUS", "0"));
}
