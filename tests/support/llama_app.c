// A program that uses llama.cpp with its log off. Its arguments are steps:
//
//   load PATH LAYERS   load a model and make a context; earlier ones stay loaded
//   decode TOKENS N    decode N batches of TOKENS tokens, in the last context
//   free               free the last model
//   threads N          load the last model's file in N threads at once, and decode in each
//   beside             load the last model's file in a thread, and go on once a line comes on stdin
//   ticks              get a signal every 20 ms from now on
//   fork               run the remaining steps in a child, and wait for it
//   reuse PATH         close every descriptor above 2, and open PATH on the next twenty
//   limit BYTES        limit the size of files
//   remove PATH, say TEXT, wait, crash
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "llama.h"

struct loaded {
    const char *path;
    int layers;
    struct llama_model *model;
    struct llama_context *context;
};

static void quiet(enum ggml_log_level level, const char *text, void *data) {}

static void load(struct loaded *each) {
    struct llama_model_params model = llama_model_default_params();
    struct llama_context_params context = llama_context_default_params();
    model.n_gpu_layers = each->layers;
    context.n_ctx = 256, context.n_threads = context.n_threads_batch = 1;
    if (!(each->model = llama_model_load_from_file(each->path, model))) exit(3);
    if (!(each->context = llama_init_from_model(each->model, context))) exit(3);
}

static void decode(struct loaded *each, int count) {
    llama_token tokens[256] = {0};
    llama_memory_clear(llama_get_memory(each->context), false);
    if (llama_decode(each->context, llama_batch_get_one(tokens, count))) exit(3);
    llama_synchronize(each->context);
}

static void *load_and_decode(void *data) {
    struct loaded own = *(struct loaded *)data;
    load(&own);
    decode(&own, 1);
    return NULL;
}

static void ignore(int number) {}

int main(int count, char **args) {
    struct loaded last = {0};
    llama_log_set(quiet, NULL);
    llama_backend_init();
    for (char **next = args + 1; *next;) {
        const char *step = *next++;
        if (!strcmp(step, "load")) {
            last.path = *next++, last.layers = atoi(*next++);
            load(&last);
        } else if (!strcmp(step, "decode")) {
            int tokens = atoi(*next++);
            for (int left = atoi(*next++); left > 0; left--) decode(&last, tokens > 1 ? tokens + left % 8 : 1);
        } else if (!strcmp(step, "free")) {
            llama_free(last.context);
            llama_model_free(last.model);
        } else if (!strcmp(step, "threads")) {
            pthread_t threads[16];
            int wanted = atoi(*next++);
            for (int index = 0; index < wanted; index++) pthread_create(&threads[index], NULL, load_and_decode, &last);
            for (int index = 0; index < wanted; index++) pthread_join(threads[index], NULL);
        } else if (!strcmp(step, "beside")) {
            static struct loaded own;
            own = last;
            pthread_create(&(pthread_t){0}, NULL, load_and_decode, &own);
            getchar();
        } else if (!strcmp(step, "ticks")) {
            signal(SIGALRM, ignore);
            setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
        } else if (!strcmp(step, "fork")) {
            int status;
            if (fork()) return wait(&status) < 0 || status;
        } else if (!strcmp(step, "reuse")) {
            for (int descriptor = 3; descriptor < 1024; descriptor++) close(descriptor);
            for (int left = 20; left > 0; left--) open(*next, O_WRONLY | O_CREAT, 0600);
            next++;
        } else if (!strcmp(step, "limit")) {
            rlim_t bytes = atoi(*next++);
            setrlimit(RLIMIT_FSIZE, &(struct rlimit){bytes, bytes});
        } else if (!strcmp(step, "remove")) {
            unlink(*next++);
        } else if (!strcmp(step, "say")) {
            puts(*next++), fflush(stdout);
        } else if (!strcmp(step, "wait")) {
            sleep(3);
        } else if (!strcmp(step, "crash")) {
            raise(SIGSEGV);
        } else {
            return 2;
        }
    }
    return 0;
}
