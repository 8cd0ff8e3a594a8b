// Wraps the simulated NVML of a machine with two GPUs, to reproduce two behaviours of NVIDIA's mock
// NVML.
#include <dlfcn.h>
#include <string.h>

#define PCI_INFO_BYTES 68

int nvmlDeviceGetIndex(void *device, unsigned *index);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device);

// A set receives the events of a GPU that was not registered with it.
int nvmlDeviceRegisterEvents(void *device, unsigned long long types, void *set) {
    int (*register_events)(void *, unsigned long long, void *) = dlsym(RTLD_NEXT, "nvmlDeviceRegisterEvents");
    unsigned index;
    void *other_device;
    return nvmlDeviceGetIndex(device, &index) ?: nvmlDeviceGetHandleByIndex_v2(1 - index, &other_device)
        ?: register_events(other_device, types, set);
}

// A link with no peer succeeds, with an empty address.
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *device, unsigned link, void *pci) {
    int (*get_remote)(void *, unsigned, void *) = dlsym(RTLD_NEXT, "nvmlDeviceGetNvLinkRemotePciInfo_v2");
    if (get_remote(device, link, pci) != 0) {
        memset(pci, 0, PCI_INFO_BYTES);
    }
    return 0;
}
