// Enough of CUDA's or HIP's runtime for llama.cpp's own backend to load a model and schedule its graphs.
// Device memory is host memory, and no kernel runs. Every function that is not here reports success.
//
// STAND_IN_CARDS lists the cards, such as "card,card,integrated". STAND_IN_STATE names a folder in which each
// process notes its memory on each card, for nvml.c.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef HIP
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define API(name) hip##name
#define VISIBLE "HIP_VISIBLE_DEVICES"
#define NODE "/dev/kfd"
typedef hipDeviceProp_t Properties;
typedef hipMemcpyKind Kind;
typedef hipDeviceAttribute_t Attribute;
#else
#include <cuda_runtime_api.h>
#define API(name) cuda##name
#define VISIBLE "CUDA_VISIBLE_DEVICES"
#define NODE "/dev/nvidiactl"
typedef struct cudaDeviceProp Properties;
typedef enum cudaMemcpyKind Kind;
typedef enum cudaDeviceAttr Attribute;
#endif

#define MOST_CARDS 16
#define MEMORY ((size_t) 16 << 30)
#define HEADER 256

typedef API(Error_t) Status;
typedef API(Stream_t) Stream;

static size_t held[MOST_CARDS];
static __thread int current;

static const char * card(int index) {
    const char * cards = getenv("STAND_IN_CARDS");
    for (cards = cards ? cards : "card"; cards && index > 0; index--) {
        cards = strchr(cards, ',');
        cards = cards ? cards + 1 : NULL;
    }
    return cards;
}

static void note(int index, long change) {
    held[index] += change;
    char path[4096];
    snprintf(path, sizeof path, "%s/%d-%d", getenv("STAND_IN_STATE"), index, getpid());
    FILE * file = getenv("STAND_IN_STATE") ? fopen(path, "w") : NULL;
    if (file) {
        fprintf(file, "%zu", held[index]);
        fclose(file);
    }
}

Status API(GetDeviceCount)(int * count) {
    const char * visible = getenv(VISIBLE);
    *count = 0;
    if (visible && visible[0] == '-') {
        return API(ErrorNoDevice);
    }
    while (card(*count)) {
        ++*count;
    }
    open(NODE, O_RDONLY); // a driver keeps it open
    return 0;
}

const char * API(GetErrorString)(Status status) {
    return status == API(ErrorNoDevice) ? "no capable device is detected" : "invalid device function";
}

Status API(GetDeviceProperties)(Properties * device, int index) {
    const int integrated = card(index)[0] == 'i';
    *device = (Properties) {
        .totalGlobalMem = MEMORY, .warpSize = 32, .major = 9, .multiProcessorCount = 64, .maxThreadsPerBlock = 1024,
        .sharedMemPerBlock = 64 << 10, .sharedMemPerBlockOptin = 227 << 10, .pciBusID = index + 1,
        .integrated = integrated,
    };
    strcpy(device->name, integrated ? "Stand-in integrated GPU" : "Stand-in card");
#ifdef HIP
    strcpy(device->gcnArchName, integrated ? "gfx1036" : "gfx1030");
#endif
    return 0;
}

Status API(DeviceGetPCIBusId)(char * id, int size, int index) {
    snprintf(id, size, "0000:%02x:00.0", index + 1);
    return 0;
}

Status API(SetDevice)(int index) { current = index; return 0; }
Status API(GetDevice)(int * index) { *index = current; return 0; }
Status API(DeviceGetAttribute)(int * value, Attribute attribute, int index) { *value = 0; return 0; }
Status API(DeviceCanAccessPeer)(int * can, int index, int peer) { *can = 0; return 0; }
Status API(MemGetInfo)(size_t * free, size_t * total) { *free = MEMORY - held[current]; *total = MEMORY; return 0; }
Status API(StreamCreateWithFlags)(Stream * stream, unsigned flags) { *stream = (Stream) held; return 0; }
Status API(EventCreateWithFlags)(API(Event_t) * event, unsigned flags) { *event = (API(Event_t)) held; return 0; }

// A build has no code for the integrated GPU.
Status API(DeviceSynchronize)(void) { return card(current)[0] == 'i' && card(1) ? API(ErrorInvalidDeviceFunction) : 0; }

static Status allocate(void ** address, size_t size, int index) {
    size_t * header = aligned_alloc(HEADER, HEADER + (size + HEADER - 1) / HEADER * HEADER);
    header[0] = index < 0 ? 0 : size;
    header[1] = index < 0 ? 0 : index;
    *address = memset((char *) header + HEADER, 0, size);
    if (index >= 0) {
        note(index, size);
    }
    return 0;
}

Status API(Free)(void * address) {
    if (address) {
        size_t * header = (size_t *) ((char *) address - HEADER);
        held[header[1]] -= header[0];
        free(header);
    }
    return 0;
}

Status API(Malloc)(void ** address, size_t size) { return allocate(address, size, current); }
#ifdef HIP
Status hipHostMalloc(void ** address, size_t size, unsigned flags) { return allocate(address, size, -1); }
#else
Status cudaMallocHost(void ** address, size_t size) { return allocate(address, size, -1); }
#endif

// Results read as zeros, so that every run gives the same wrong reply.
Status API(Memcpy)(void * to, const void * from, size_t size, Kind kind) {
    kind == API(MemcpyDeviceToHost) ? memset(to, 0, size) : memmove(to, from, size);
    return 0;
}

Status API(MemcpyAsync)(void * to, const void * from, size_t size, Kind kind, Stream stream) { return API(Memcpy)(to, from, size, kind); }
Status API(MemcpyPeerAsync)(void * to, int a, const void * from, int b, size_t size, Stream stream) { memmove(to, from, size); return 0; }
Status API(Memset)(void * to, int value, size_t size) { memset(to, value, size); return 0; }
Status API(MemsetAsync)(void * to, int value, size_t size, Stream stream) { memset(to, value, size); return 0; }

#ifdef HIP
Status hipOccupancyMaxActiveBlocksPerMultiprocessor(int * count, const void * kernel, int block, size_t shared) {
#else
Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int * count, const void * kernel, int block, size_t shared, unsigned flags) {
#endif
    *count = 1;
    return 0;
}

#ifndef HIP
// The driver's own interface. Without virtual memory management, llama.cpp allocates through cudaMalloc.
int cuDeviceGetAttribute(int * value, int attribute, int index) { *value = 0; return 0; }
#endif
