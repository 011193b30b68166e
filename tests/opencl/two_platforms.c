/* Stands in for an OpenCL loader. Platform 1 offers the GPUs on buses 1 and 2; platform 2 those on 2 and 3. */

#include <stdint.h>
#include <string.h>

int clGetPlatformIDs(unsigned room, intptr_t *platforms, unsigned *count) {
    for (unsigned i = 0; i < room; i++) platforms[i] = i + 1;
    if (count) *count = 2;
    return 0;
}

int clGetDeviceIDs(intptr_t platform, uint64_t type, unsigned room, intptr_t *devices, unsigned *count) {
    for (unsigned i = 0; i < room; i++) devices[i] = platform + i;
    if (count) *count = 2;
    return 0;
}

int clGetDeviceInfo(intptr_t device, unsigned question, size_t room, void *answer, size_t *size) {
    char name[64] = "Toy", extensions[64] = "cl_khr_pci_bus_info cl_khr_device_uuid", uuid[16] = {device};
    uint32_t address[] = {0x10, device, 0x1f, 0};
    uint64_t gpu = 4, memory = 1ull << 36;
    const void *known = question == 0x102B   ? (void *)name
                        : question == 0x1030 ? (void *)extensions
                        : question == 0x106A ? (void *)uuid
                        : question == 0x410F ? (void *)address
                        : question == 0x1000 ? (void *)&gpu
                                             : (void *)&memory;
    if (answer) memcpy(answer, known, room);
    if (size) *size = 64;
    return 0;
}
