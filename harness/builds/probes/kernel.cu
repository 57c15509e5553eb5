// Runs a kernel on each device: only that shows whether the driver and the chosen architectures suit it.
#include <cstdio>

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define API(name) hip##name
using Properties = hipDeviceProp_t;
#else
#define API(name) cuda##name
using Properties = cudaDeviceProp;
#endif

__global__ void nothing() {}

static Properties properties_of(int index) {
    Properties device = {};
    (void) API(GetDeviceProperties)(&device, index);
    return device;
}

int main() {
    int count = 0, driver = 0;
    auto status = API(GetDeviceCount)(&count);
    if (status != API(Success)) {
        (void) API(DriverGetVersion)(&driver);
        std::printf("error\t%s\t%d\n", API(GetErrorString)(status), driver);
        return 0;
    }
    bool has_card = false;
    for (int index = 0; index < count; index++) {
        has_card |= !properties_of(index).integrated;
    }
    for (int index = 0; index < count; index++) {
        const Properties device = properties_of(index);
        // llama.cpp leaves out an integrated GPU where there is a card, so the build needs no code for it.
        if (device.integrated && has_card) {
            std::printf("unused\t%s\t\n", device.name);
            continue;
        }
        (void) API(SetDevice)(index);
        nothing<<<1, 1>>>();
        status = API(GetLastError)();
        if (status == API(Success)) {
            status = API(DeviceSynchronize)();
        }
        const bool works = status == API(Success);
        std::printf("%s\t%s\t%s\n", works ? "gpu" : "broken", device.name, works ? "" : API(GetErrorString)(status));
    }
}
