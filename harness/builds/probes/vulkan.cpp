#include <cstdio>
#include <vulkan/vulkan.h>

int main() {
    VkApplicationInfo application = {};
    application.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO;
    application.apiVersion = VK_API_VERSION_1_2;
    VkInstanceCreateInfo request = {};
    request.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO;
    request.pApplicationInfo = &application;
#ifdef __APPLE__
    const char * portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
    request.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    request.enabledExtensionCount = 1;
    request.ppEnabledExtensionNames = &portability;
#endif
    VkInstance instance;
    if (vkCreateInstance(&request, nullptr, &instance) != VK_SUCCESS) {
        std::puts("error\tno Vulkan driver could be loaded\t");
        return 0;
    }
    VkPhysicalDevice devices[64];
    uint32_t count = 64;
    if (vkEnumeratePhysicalDevices(instance, &count, devices) < 0) {
        count = 0;
    }
    VkPhysicalDeviceProperties found[64];
    bool has_card = false;
    for (uint32_t index = 0; index < count; index++) {
        vkGetPhysicalDeviceProperties(devices[index], &found[index]);
        has_card |= found[index].deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    }
    for (uint32_t index = 0; index < count; index++) {
        const auto type = found[index].deviceType;
        const bool unused = has_card && type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
        const char * kind = type == VK_PHYSICAL_DEVICE_TYPE_CPU ? "software" : unused ? "unused" : "gpu";
        std::printf("%s\t%s\t\n", kind, found[index].deviceName);
    }
}
