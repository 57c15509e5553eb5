// Faults to preload into an unchanged llama-server. SOAK_FAULT names one, which begins with task SOAK_FAULT_AFTER.
// The server's library calls these functions of its own through the dynamic linker, so they can be replaced.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define RELEASE "_ZN11server_slot7releaseEv"
#define PROCESS_TASKS "_ZN12server_queue17process_new_tasksEb"
#define SAMPLE "_Z21common_sampler_sampleP14common_samplerP13llama_contextib"

static _Atomic int tasks;

static int is_on(const char *fault) {
    static _Atomic int has_begun;
    const char *asked = getenv("SOAK_FAULT"), *after = getenv("SOAK_FAULT_AFTER");
    if (!asked || strcmp(asked, fault) || tasks < (after ? atoi(after) : 0)) return 0;
    if (!has_begun++) fprintf(stderr, "planted fault begins at %ld\n", (long)time(NULL));
    return 1;
}

void release(void *slot) __asm__(RELEASE);
void release(void *slot) {
    static void *kept;
    tasks++;
    if (is_on("leak")) memset(mmap(NULL, 1 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 1 << 20);
    if (is_on("crash")) raise(SIGSEGV);
    if (is_on("slot") && !kept) kept = slot;
    if (slot == kept)
        usleep(1000);  // it goes on generating: for ever with --context-shift, or else until its context is full
    else
        ((void (*)(void *))dlsym(RTLD_NEXT, RELEASE))(slot);
}

_Bool process_tasks(void *queue, _Bool is_yielding) __asm__(PROCESS_TASKS);
_Bool process_tasks(void *queue, _Bool is_yielding) {
    while (is_on("queue")) sleep(1);
    if (is_on("slow")) usleep(20000);
    return ((_Bool (*)(void *, _Bool))dlsym(RTLD_NEXT, PROCESS_TASKS))(queue, is_yielding);
}

int sample(void *sampler, void *context, int index, _Bool is_grammar_first) __asm__(SAMPLE);
int sample(void *sampler, void *context, int index, _Bool is_grammar_first) {
    int token = ((int (*)(void *, void *, int, _Bool))dlsym(RTLD_NEXT, SAMPLE))(sampler, context, index, is_grammar_first);
    return token + is_on("answer");
}
