/* A libamd_smi.so with the calls that pyrsmi makes, answering from the state file that amd_smi.py writes. */
#define STATE_VARIABLE "AMD_SMI_STUB_STATE"
#include "stub_state.h"
#include <stdint.h>

enum { OK, NOT_SUPPORTED = 2 };

/* A handle is the GPU's index plus one, which survives pyrsmi's cutting it to 32 bits. */
typedef unsigned Handle;

#define FETCH(key) \
    char gpu[16]; \
    u64 v[MOST_NUMBERS]; \
    sprintf(gpu, "gpu%u", handle - 1); \
    int error = enter(gpu, __func__); \
    if (error) return error; \
    if (numbers(v, "%s." key, gpu) < 0) return NOT_SUPPORTED

int amdsmi_init(unsigned flags) {
    puts("a vendor library's chatter on standard output");
    fflush(stdout);
    return enter("library", __func__);
}

int amdsmi_shut_down(void) { return OK; }

int amdsmi_get_processor_handles_by_type(unsigned type, uintptr_t *handles, unsigned *count) {
    *count = setting("library", "count");
    for (unsigned index = 0; handles && index < *count; index++) handles[index] = index + 1;
    return OK;
}

int amdsmi_get_gpu_device_bdf(Handle handle, u64 *out) {
    FETCH("pci");
    *out = v[0] << 16 | v[1] << 8 | v[2] << 3 | v[3];
    return OK;
}

int amdsmi_get_gpu_asic_info(Handle handle, char *market_name) {
    FETCH("pci");
    return text(market_name, 256, "%s.name", gpu) ? OK : NOT_SUPPORTED;
}

int amdsmi_get_gpu_activity(Handle handle, unsigned out[2]) {
    FETCH("activity");
    out[0] = v[0], out[1] = v[1];
    return OK;
}

int amdsmi_get_gpu_memory_usage(Handle handle, int type, u64 *out) {
    FETCH("memory_used");
    *out = v[0];
    return OK;
}

int amdsmi_get_gpu_memory_total(Handle handle, int type, u64 *out) {
    FETCH("memory_total");
    *out = v[0];
    return OK;
}

int amdsmi_get_power_info(Handle handle, unsigned out[4]) {
    FETCH("watts");
    out[2] = v[0];
    return OK;
}

int amdsmi_topo_get_link_type(Handle handle, Handle peer, u64 *hops, int *type) {
    FETCH("route");
    *hops = v[0], *type = v[1];
    return OK;
}
