// Plays NVML for the stand-in's two GPUs, which it numbers 4 and 5. They are NVML_BUSY percent busy.
// A file at NVML_XID, holding a device, an Xid and a count of processes, is one event, and is removed.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID = 2, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };

static const char prefix[] = "GPU-67707572-696e-672d-7374-616e64696e0";
static int registered[2];
static unsigned processes;

int nvmlInit_v2(void) { return OK; }
int nvmlEventSetCreate(long *set) { return *set = 1, OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { return index < 2 ? *device = index + 1, OK : INVALID; }
int nvmlDeviceGetUUID(long device, char *text, unsigned room) { return snprintf(text, room, "%s%ld", prefix, device - 1), OK; }
int nvmlDeviceGetIndex(long device, unsigned *index) { return *index = (unsigned)device + 3, OK; }
int nvmlDeviceRegisterEvents(long device, long kinds, long set) { return registered[device - 1] = kinds == 8 && set, OK; }
int nvmlDeviceGetUtilizationRates(long device, unsigned *rates) { return (void)device, *rates = atoi(getenv("NVML_BUSY") ?: "0"), OK; }
int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count) { return (void)device, *count = processes, TOO_SMALL; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *device) {
  return strncmp(uuid, prefix, strlen(prefix)) ? NOT_FOUND : (*device = atoi(uuid + strlen(prefix)) + 1, OK);
}

int nvmlEventSetWait_v2(long set, long event[3], unsigned ms) {
  for (unsigned waited = 0; set && waited < ms; waited += 5, usleep(5000)) {
    FILE *file = fopen(getenv("NVML_XID") ?: "", "r");
    if (!file) continue;
    int fields = fscanf(file, "%ld %ld %u", &event[0], &event[2], &processes);
    fclose(file);
    if (fields == 3 && registered[event[0]++] && !unlink(getenv("NVML_XID"))) return OK;
  }
  return TIMEOUT;
}
