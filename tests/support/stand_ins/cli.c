/* A stand-in for llama-cli: replays a captured log, replies on the terminal, and waits for /exit. */
#include "common.h"

int main(int argc, char **argv) {
    (void)argc;
    answer_queries(argv, "cli");
    const char *model = option(argv, "-m", "--model", ""), *prompt = option(argv, "-p", "--prompt", "");
    const char *transcript = option(argv, "-o", "--output-file", "/dev/null");
    const char *log = choose_log(argv), *reply = setting("STAND_IN_REPLY", DEFAULT_REPLY);
    if (!strcmp(option(argv, "-fa", "--flash-attn", "auto"), setting("STAND_IN_ATTENTION", ""))) reply = "?";
    map_model(model);
    int traced = getenv("GGML_SCHED_DEBUG") && !strcmp(log, "cpu"); /* only the CPU's graphs were captured */
    replay(stdout, log, traced ? "-traced.jsonl" : "-run.jsonl", model);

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
    replay(stdout, log, "-exit.jsonl", model);
    return atoi(setting("STAND_IN_STATUS", "0"));
}
