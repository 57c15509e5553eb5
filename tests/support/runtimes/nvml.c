// NVML for the cards of runtime.c. STAND_IN_NVML plants what real drivers do:
//   container  processes have their ids on the host, which differ from those in the container
//   empty      processes hold no memory
//   wsl        the card's name is not text, as with driver 555
//   lost       the first card cannot be opened
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

typedef struct {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
} Process;

static int has(const char * fault) { return getenv("STAND_IN_NVML") && !strcmp(getenv("STAND_IN_NVML"), fault); }

int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char * text, unsigned size) { strcpy(text, "555.42"); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long * handle) { *handle = index + 1; return has("lost") && !index ? GPU_IS_LOST : 0; }
int nvmlDeviceGetName(long handle, char * text, unsigned size) { strcpy(text, has("wsl") ? "\xf8\x95\xa0\x81" : "Stand-in card"); return 0; }
int nvmlDeviceGetCudaComputeCapability(long handle, int * major, int * minor) { *major = 9; *minor = 0; return 0; }
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long * memory) { memory[0] = 16ULL << 30; return 0; }

int nvmlDeviceGetCount_v2(unsigned * count) {
    *count = 1;
    for (const char * cards = getenv("STAND_IN_CARDS"); cards && (cards = strchr(cards, ',')); cards++) {
        ++*count;
    }
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned * count, Process * processes) {
    const unsigned room = *count;
    DIR * folder = opendir(getenv("STAND_IN_STATE"));
    *count = 0;
    for (struct dirent * entry; (entry = readdir(folder));) {
        Process process = {0};
        char path[4096];
        int index;
        if (sscanf(entry->d_name, "%d-%u", &index, &process.pid) == 2 && index + 1 == handle && ++*count <= room) {
            snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_STATE"), entry->d_name);
            FILE * file = fopen(path, "r");
            if (fscanf(file, "%llu", &process.bytes) != 1 || has("empty")) {
                process.bytes = 1;
            }
            fclose(file);
            process.pid += has("container") ? 5000000 : 0;
            processes[*count - 1] = process;
        }
    }
    closedir(folder);
    return *count > room ? INSUFFICIENT_SIZE : 0;
}
