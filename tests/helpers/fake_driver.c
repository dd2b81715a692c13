/* Stands in for libcuda.so.1 and libnvidia-ml.so.1. The cards' memory is the process's own. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_CONTEXT = 201, COMPUTE_MODE = 20, MAJOR = 75 };
static _Thread_local void *current;
int started;

static long setting(const char *name, long usual)
{
    return getenv(name) ? atol(getenv(name)) : usual;
}

int cuInit(unsigned flags)
{
    started = 1;
    sleep(setting("FAKE_INIT_SECONDS", 0));
    return setting("FAKE_STATUS", 0);
}

int cuDriverGetVersion(int *version) { return *version = 12040, 0; }
int cuGetErrorName(int status, const char **name) { return *name = "CUDA_ERROR_UNKNOWN", 0; }
int cuDeviceGetCount(int *count) { return *count = setting("FAKE_GPUS", 2), 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetName(char *name, int n, int device) { return snprintf(name, n, "C%d", device), 0; }
int cuDeviceGetPCIBusId(char *bus, int n, int device) { return snprintf(bus, n, "%d", device), 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { return *size = 80UL << 30, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &started, 0; }
int cuCtxSetCurrent(void *context) { return current = context, 0; }
int cuMemHostRegister_v2(void *start, size_t size, unsigned flags) { return 0; }

int cuDeviceGetAttribute(int *value, int which, int device)
{
    *value = which == COMPUTE_MODE ? setting("FAKE_COMPUTE_MODE", 0) : which == MAJOR ? 8 : 6;
    return 0;
}

int cuMemcpyDtoH_v2(void *host, unsigned long long device, size_t size)
{
    return current == &started ? memcpy(host, (void *)device, size), 0 : INVALID_CONTEXT;
}

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, long *card) { return *card = atol(bus), 0; }

/* Another program holds most of the second card. */
int nvmlDeviceGetMemoryInfo(long card, unsigned long long *total_free_used)
{
    return total_free_used[1] = (card ? 5ULL : 79) << 30, 0;
}
