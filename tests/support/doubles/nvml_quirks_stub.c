/* The stub NVML, with the ways in which particular GPUs and drivers differ from an A100 on bare metal. */
#define nvmlDeviceGetFieldValues plain_field_values
#define nvmlDeviceGetNvLinkErrorCounter plain_link_counter
#define nvmlDeviceGetComputeRunningProcesses_v3 plain_processes
#include "nvml_stub.c"
#undef nvmlDeviceGetFieldValues
#undef nvmlDeviceGetNvLinkErrorCounter
#undef nvmlDeviceGetComputeRunningProcesses_v3

SCALAR(VirtualizationMode, unsigned, "virtualization")

int nvmlDeviceGetMarginTemperature(Device device, int out[2]) {
    FETCH("margin");
    out[1] = v[0];
    return OK;
}

/* `margin_limits` are the fields 193 and up, and `margin_type` their nvmlValueType_t. */
int nvmlDeviceGetFieldValues(Device device, int count, struct Field *fields) {
    OR_RETURN(plain_field_values(device, count, fields));
    u64 v[MOST_NUMBERS];
    int n = numbers(v, "%s.margin_limits", device);
    for (struct Field *field = fields; field < fields + count; field++) {
        int which = field->id - 193;
        if (which < 0 || which >= n) continue;
        field->status = OK, field->type = setting(device, "margin_type"), field->value = (unsigned)v[which];
    }
    return OK;
}

int nvmlDeviceGetNvLinkErrorCounter(Device device, unsigned link, unsigned counter, u64 *out) {
    int error = counter == 3 ? setting(device, "crc_data_error") : OK;
    return error ? error : plain_link_counter(device, link, counter, out);
}

struct LongProcess { struct Process process; u64 protected_bytes; };

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, struct Process *out) {
    OR_RETURN(plain_processes(device, count, out));
    if (!setting("library", "long_process_entries")) return OK;
    for (int i = *count - 1; i >= 0; i--) {
        struct LongProcess entry = {out[i], 0};
        memcpy((char *)out + i * sizeof entry, &entry, sizeof entry);
    }
    return OK;
}
