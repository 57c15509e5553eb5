/* A stand-in for llama-bench: replays a captured log, and prints one row of made-up times in the `jsonl` format. */
#include "common.h"

static int number(char **argv, const char *flag, const char *alias, const char *fallback) {
    return atoi(option(argv, flag, alias, fallback));
}

int main(int argc, char **argv) {
    (void)argc;
    answer_queries(argv, "bench");
    const char *model = option(argv, "-m", "--model", "");
    int on_cpu = !getenv("STAND_IN_LOG") && !*DEFAULT_LOG && !number(argv, "-ngl", "--n-gpu-layers", "99");
    map_model(model);
    replay(stderr, on_cpu ? "cpu" : choose_log(argv), "-bench.txt", model);

    int prompt = number(argv, "-p", "--n-prompt", "512"), generated = number(argv, "-n", "--n-gen", "128");
    printf("{\"build_commit\": \"%s\", \"n_batch\": %d, \"n_ubatch\": %d, \"n_threads\": %d, ", COMMIT,
           number(argv, "-b", "--batch-size", "2048"), number(argv, "-ub", "--ubatch-size", "512"),
           number(argv, "-t", "--threads", "1"));
    printf("\"type_k\": \"%s\", \"type_v\": \"%s\", ", option(argv, "-ctk", "--cache-type-k", "f16"),
           option(argv, "-ctv", "--cache-type-v", "f16"));
    printf("\"n_prompt\": %d, \"n_gen\": %d, \"n_depth\": %d, \"samples_ns\": [", prompt, generated,
           number(argv, "-d", "--n-depth", "0"));

    /* Turning flash attention off gains a quarter, so that `tune` has something to find. The noise is under 0.1%. */
    double speed = atof(setting("STAND_IN_SPEED", "1000"));
    if (!strcmp(option(argv, "-fa", "--flash-attn", ""), "off")) speed *= 1.25;
    for (int sample = 0; sample < number(argv, "-r", "--repetitions", "5"); sample++)
        printf("%s %.0f", sample ? "," : "", (prompt + generated) * (1e9 + (getpid() + sample) % 97 * 1e4) / speed);
    puts(" ]}");
    return 0;
}
