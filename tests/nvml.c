/* See nvml.py, which defines FOLDER and GPUS. A device's handle is its index plus one. */

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, GPU_IS_LOST = 15 };
enum { FAILS = -1, HANGS = -2, CRASHES = -3 };

typedef struct { int percent, model; } Setting;

static Setting read_setting(const char *path) {
    Setting setting = {0, 0};
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%d %d", &setting.percent, &setting.model) != 2) setting.percent = FAILS;
        fclose(file);
    }
    return setting;
}

static Setting setting_of(long device) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld", FOLDER, device - 1);
    return read_setting(path);
}

static int obey(Setting setting) {
    while (setting.percent == HANGS) pause();
    if (setting.percent == CRASHES) raise(SIGKILL);
    return setting.percent == FAILS ? GPU_IS_LOST : SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    /* It stays open, and a child would inherit it, as it might the real library's devices. */
    int calls = open(FOLDER "/inits", O_WRONLY | O_CREAT | O_APPEND, 0600);
    return write(calls, ".", 1) == 1 ? obey(read_setting(FOLDER "/init")) : GPU_IS_LOST;
}

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = GPUS;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) {
    *device = index + 1;
    return index < GPUS ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(long device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%08lx-1111-2222-3333-444444444444", device - 1);
    return SUCCESS;
}

int nvmlDeviceGetName(long device, char *name, unsigned size) {
    snprintf(name, size, "NVIDIA T%d", setting_of(device).model);
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(long device, unsigned *gpu_and_memory) {
    Setting setting = setting_of(device);
    gpu_and_memory[0] = setting.percent;
    gpu_and_memory[1] = 0;
    return obey(setting);
}
