/* A libnvidia-ml.so.1 that answers from the state file that nvml.py writes.
 * With OLD_DRIVER it lacks the symbols that a driver from before Ampere lacks. */
#define STATE_VARIABLE "NVML_STUB_STATE"
#include "stub_state.h"
#include <stdint.h>
#include <sys/file.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, TIMEOUT = 10 };
enum { MOST_GPUS = 64, MIG_SLOTS = 7 };

/* A handle is the prefix of its device's keys: "gpu0", or "gpu0mig1". */
typedef const char *Device;
static char devices[MOST_GPUS][1 + MIG_SLOTS][16];
static int sessions, held_device = -1;

static int enter_library(const char *function) {
    return sessions ? enter("library", function) : UNINITIALIZED;
}

static int enter_device(Device device, const char *function) {
    return sessions ? enter(device, function) : UNINITIALIZED;
}

#define OR_RETURN(call) do { int error = (call); if (error) return error; } while (0)
/* Fills `v` from the device's key, or returns the reason why not. */
#define FETCH(key, ...) \
    u64 v[MOST_NUMBERS]; \
    OR_RETURN(enter_device(device, __func__)); \
    int n = numbers(v, "%s." key, device, ##__VA_ARGS__); \
    if (n < 0) return NOT_SUPPORTED

#define SCALAR(name, type, key) \
    int nvmlDeviceGet##name(Device device, type *out) { FETCH(key); *out = v[0]; return OK; }
#define BY_ARGUMENT(name, key) \
    int nvmlDeviceGet##name(Device device, unsigned which, unsigned *out) { \
        FETCH(key); \
        if (which >= n) return NOT_SUPPORTED; \
        *out = v[which]; \
        return OK; \
    }
#define PAIR(name, key) \
    int nvmlDeviceGet##name(Device device, unsigned *first, unsigned *second) { \
        FETCH(key); *first = v[0]; *second = v[n - 1]; return OK; \
    }
#define TEXT(name, key) \
    int nvmlDeviceGet##name(Device device, char *out, unsigned size) { \
        OR_RETURN(enter_device(device, __func__)); \
        return text(out, size, "%s." key, device) ? OK : NOT_SUPPORTED; \
    }

const char *nvmlErrorString(int code) { return "stub error"; }

/* The shared lock stands for the open device files that keep a real driver from being unloaded. */
int nvmlInitWithFlags(unsigned flags) {
    OR_RETURN(enter("library", __func__));
    if (sessions++ == 0) flock(held_device = open_beside_state(".held", O_RDONLY), LOCK_SH);
    return OK;
}

int nvmlShutdown(void) {
    if (!sessions) return UNINITIALIZED;
    if (--sessions == 0) close(held_device);
    return OK;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    OR_RETURN(enter_library(__func__));
    return text(out, size, "library.driver") ? OK : NOT_SUPPORTED;
}

int nvmlSystemGetCudaDriverVersion(int *out) {
    OR_RETURN(enter_library(__func__));
    *out = setting("library", "cuda");
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    OR_RETURN(enter_library(__func__));
    *out = setting("library", "count");
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) {
    if (index >= setting("library", "count")) return INVALID_ARGUMENT;
    if (!*devices[index][0]) sprintf(devices[index][0], "gpu%u", index);
    return enter_device(*out = devices[index][0], __func__);
}

struct Pci { char legacy[16]; unsigned domain, bus, device, device_id, subsystem_id; char bus_id[32]; };

int nvmlDeviceGetPciInfo_v3(Device device, struct Pci *out) {
    FETCH("pci");
    *out = (struct Pci){.domain = v[0], .bus = v[1], .device = v[2], .device_id = v[4] << 16 | 0x10de};
    sprintf(out->bus_id, "%08llX:%02llX:%02llX.%llX", v[0], v[1], v[2], v[3]);
    return OK;
}

TEXT(Name, "name")
TEXT(UUID, "uuid")
TEXT(VbiosVersion, "vbios")
PAIR(CudaComputeCapability, "capability")
SCALAR(ComputeMode, unsigned, "compute_mode")
SCALAR(PowerUsage, unsigned, "milliwatts")
SCALAR(EnforcedPowerLimit, unsigned, "milliwatts_limit")
SCALAR(TotalEnergyConsumption, u64, "millijoules")
SCALAR(FanSpeed, unsigned, "fan_percent")
SCALAR(CurrPcieLinkWidth, unsigned, "pcie_width")
SCALAR(MaxPcieLinkWidth, unsigned, "pcie_max_width")
SCALAR(CurrPcieLinkGeneration, unsigned, "pcie_generation")
SCALAR(MaxPcieLinkGeneration, unsigned, "pcie_max_generation")
SCALAR(PcieReplayCounter, unsigned, "pcie_replays")
SCALAR(RetiredPagesPendingStatus, unsigned, "retirement_pending")
SCALAR(CurrentClocksThrottleReasons, u64, "throttle")
BY_ARGUMENT(Temperature, "celsius")
BY_ARGUMENT(TemperatureThreshold, "limits_celsius")
BY_ARGUMENT(ClockInfo, "megahertz")
BY_ARGUMENT(NvLinkState, "nvlinks")

int nvmlDeviceGetUtilizationRates(Device device, unsigned out[2]) {
    FETCH("utilization");
    out[0] = v[0], out[1] = setting(device, "memory_busy");
    return OK;
}

int nvmlDeviceGetMemoryInfo(Device device, u64 out[3]) {
    FETCH("memory_total");
    u64 used = setting(device, "memory_used") + setting(device, "memory_reserved");
    out[0] = v[0], out[1] = v[0] - used, out[2] = used;
    return OK;
}

int nvmlDeviceGetTotalEccErrors(Device device, unsigned kind, unsigned lifetime, u64 *out) {
    FETCH("%s", lifetime ? "ecc_lifetime" : "ecc");
    *out = v[kind];
    return OK;
}

int nvmlDeviceGetRetiredPages(Device device, unsigned cause, unsigned *count, u64 *pages) {
    FETCH("retired_pages");
    int fits = *count >= v[cause];
    *count = v[cause];
    return fits ? OK : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetNvLinkErrorCounter(Device device, unsigned link, unsigned counter, u64 *out) {
    FETCH("nvlink_errors");
    *out = v[counter] + link;
    return OK;
}

struct Field { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; };

int nvmlDeviceGetFieldValues(Device device, int count, struct Field *fields) {
    OR_RETURN(enter_device(device, __func__));
    for (struct Field *field = fields; field < fields + count; field++) {
        u64 v[MOST_NUMBERS] = {0};
        const char *key = field->id == 82 ? "memory_celsius" : field->id == 230 ? "recovery_action" : "";
        field->status = numbers(v, "%s.%s", device, key) > 0 ? OK : NOT_SUPPORTED;
        field->type = 1, field->value = v[0];
    }
    return OK;
}

struct Process { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };

#define PROCESSES(name, key) \
    int nvmlDeviceGet##name(Device device, unsigned *count, struct Process *out) { \
        FETCH(key); \
        int fits = *count >= n / 2; \
        *count = n / 2; \
        for (int i = 0; fits && i < n / 2; i++) out[i] = (struct Process){v[2 * i], v[2 * i + 1]}; \
        return fits ? OK : INSUFFICIENT_SIZE; \
    }
PROCESSES(ComputeRunningProcesses_v2, "processes")
PROCESSES(GraphicsRunningProcesses_v2, "graphics")

/* Xids are lines of "gpuN code" in a file. An event set is an open descriptor on it. */
static char registered[MOST_GPUS];

int nvmlEventSetCreate(void **out) {
    int file = open_beside_state(".xids", O_RDONLY);
    lseek(file, 0, SEEK_END);
    memset(registered, 0, sizeof registered);
    *out = fdopen(file, "r");
    return OK;
}

int nvmlEventSetFree(void *set) { return fclose(set); }

int nvmlDeviceRegisterEvents(Device device, u64 types, void *set) {
    OR_RETURN(enter_device(device, __func__));
    registered[atoi(device + 3)] = (types & 8) != 0;
    return OK;
}

struct Event { Device device; u64 type, data; unsigned gpu_instance, compute_instance; };

int nvmlEventSetWait_v2(void *set, struct Event *out, unsigned milliseconds) {
    unsigned index, code;
    clearerr(set);
    while (fscanf(set, " gpu%u %u", &index, &code) == 2) {
        if (!registered[index]) continue;
        *out = (struct Event){devices[index][0], 8, code};
        return OK;
    }
    return TIMEOUT;
}

#ifndef OLD_DRIVER
PROCESSES(ComputeRunningProcesses_v3, "processes")
PROCESSES(GraphicsRunningProcesses_v3, "graphics")
SCALAR(CurrentClocksEventReasons, u64, "throttle")
SCALAR(GpuInstanceId, unsigned, "gpu_instance")
SCALAR(ComputeInstanceId, unsigned, "compute_instance")
PAIR(MigMode, "mig_mode")

int nvmlDeviceGetTemperatureV(Device device, int out[3]) {
    FETCH("celsius");
    out[2] = v[0];
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, u64 out[5]) {
    FETCH("memory_total");
    out[1] = v[0], out[2] = setting(device, "memory_reserved"), out[4] = setting(device, "memory_used");
    out[3] = out[1] - out[2] - out[4];
    return OK;
}

int nvmlDeviceGetRemappedRows(Device device, unsigned *ce, unsigned *ue, unsigned *pending, unsigned *failed) {
    FETCH("remapped_rows");
    *ce = v[0], *ue = v[1];
    *pending = setting(device, "retirement_pending"), *failed = setting(device, "retirement_failed");
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *out) {
    *out = MIG_SLOTS;
    return enter_device(device, __func__);
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned slot, Device *out) {
    OR_RETURN(enter_device(device, __func__));
    char *instance = devices[atoi(device + 3)][1 + slot];
    if (!*instance) sprintf(instance, "%.6smig%u", device, slot % MIG_SLOTS);
    *out = instance;
    return setting(instance, "memory_total") ? OK : NOT_FOUND;
}
#endif
