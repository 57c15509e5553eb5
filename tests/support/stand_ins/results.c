/* A stand-in for llama-results: replays llama-cli's log, and gives made-up logits. Its help is llama-cli's too. */
#include "common.h"

int main(int argc, char **argv) {
    (void)argc;
    answer_queries(argv, "cli");
    const char *model = option(argv, "-m", "--model", ""), *log = choose_log(argv);
    map_model(model);
    replay(stdout, log, "-run.jsonl", model);

    char logits[4096];
    const char *kind = strcmp(log, "software") ? "right" : setting("STAND_IN_ARITHMETIC", "right");
    snprintf(logits, sizeof logits, "%s/logits-%s.gguf", CAPTURES, kind);
    if (symlink(logits, option(argv, "-o", "--output", ""))) die("--output");
    return 0;
}
