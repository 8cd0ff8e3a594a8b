// A no-op CUDA and NVML library with one GPU. Every function accepts any arguments.
//
// CONTEXT_MILLISECONDS   the duration of context creation
// RELOCATED              cuGetProcAddress returns addresses other than the exported ones
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#ifndef CONTEXT_MILLISECONDS
#define CONTEXT_MILLISECONDS 0
#endif
#define UUID "GPU-01010101-0101-0101-0101-010101010101"
#define TOTAL_BYTES (80ull << 30)

#define DEFINE_NO_OP(name) int name() { return 0; }
#define DEFINE_GETTER(name, type, value) int name(type *output) { *output = value; return 0; }
#define DEFINE_HANDLE_GETTER(name, type, value) int name(void *handle, type *output) { *output = value; return 0; }

static int has_context;
static uint64_t next_address;

DEFINE_NO_OP(cuInit) DEFINE_NO_OP(cuCtxSetCurrent) DEFINE_NO_OP(cuCtxPushCurrent_v2) DEFINE_NO_OP(cuCtxPopCurrent_v2)
DEFINE_NO_OP(cuMemFree_v2) DEFINE_NO_OP(cuLaunchKernel) DEFINE_NO_OP(cuThreadExchangeStreamCaptureMode)
DEFINE_NO_OP(cuEventRecord) DEFINE_NO_OP(cuEventQuery) DEFINE_NO_OP(cuEventDestroy_v2)
DEFINE_GETTER(cuDriverGetVersion, int, 14000) DEFINE_GETTER(cuDeviceGetCount, int, 1) DEFINE_GETTER(cuDeviceGet, int, 0)
DEFINE_GETTER(cuDeviceTotalMem_v2, uint64_t, TOTAL_BYTES)
DEFINE_GETTER(cuCtxGetCurrent, uint64_t, has_context) DEFINE_GETTER(cuCtxGetDevice, int, 0)
DEFINE_GETTER(cuMemAlloc_v2, uint64_t, next_address += 4096)
DEFINE_GETTER(cuEventCreate, uint64_t, 1) DEFINE_GETTER(cuEventElapsedTime, float, 0)
DEFINE_HANDLE_GETTER(cuStreamIsCapturing, int, 0) DEFINE_HANDLE_GETTER(cuStreamGetCtx, uint64_t, 1)

// A version from a later CUDA release, with different arguments.
int cuMemAlloc_v3(uint64_t bytes, uint64_t *address) { *address = 3; return 0; }
DEFINE_GETTER(cuSomethingNew, uint64_t, 42)

int cuDeviceGetAttribute(int *value, int attribute) { *value = attribute == 16 ? 132 : 2048; return 0; }
int cuDeviceGetUuid_v2(char *uuid) { memset(uuid, 1, 16); return 0; }
int cuDeviceGetUuid(char *uuid) { memset(uuid, 1, 16); return 0; }
int cuMemGetInfo_v2(uint64_t *free, uint64_t *total) { *free = *total = TOTAL_BYTES; return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { *active = has_context; return 0; }
int cuDevicePrimaryCtxRelease_v2() { has_context = 0; return 0; }

int cuDevicePrimaryCtxRetain(uint64_t *context) {
  if (!has_context && CONTEXT_MILLISECONDS) usleep(CONTEXT_MILLISECONDS * 1000);
  *context = has_context = 1;
  return 0;
}

#ifdef RELOCATED
static DEFINE_GETTER(relocated_alloc, uint64_t, next_address += 8192)
#else
#define relocated_alloc cuMemAlloc_v2
#endif

int cuGetProcAddress(const char *name, void **function, int version) {
  *function = !strcmp(name, "cuMemAlloc")       ? (version >= 14000 ? (void *)cuMemAlloc_v3 : version >= 3020 ? relocated_alloc : 0)
              : !strcmp(name, "cuLaunchKernel") ? (void *)cuLaunchKernel
              : !strcmp(name, "cuSomethingNew") ? (void *)cuSomethingNew
                                                : 0;
  return *function ? 0 : 500;
}

int cuGetProcAddress_v2(const char *name, void **function, int version) {
  cuGetProcAddress(name, function, version);
  return 0;
}

DEFINE_NO_OP(nvmlInit) DEFINE_NO_OP(nvmlInit_v2) DEFINE_NO_OP(nvmlInitWithFlags)
DEFINE_GETTER(nvmlDeviceGetCount, int, 1) DEFINE_GETTER(nvmlDeviceGetCount_v2, int, 1)
DEFINE_HANDLE_GETTER(nvmlDeviceGetHandleByUUID, uint64_t, 1) DEFINE_HANDLE_GETTER(nvmlDeviceGetIndex, int, 0)
DEFINE_HANDLE_GETTER(nvmlDeviceGetHandleByIndex, uint64_t, 1) DEFINE_HANDLE_GETTER(nvmlDeviceGetHandleByIndex_v2, uint64_t, 1)

int nvmlDeviceGetUUID(void *gpu, char *uuid) { strcpy(uuid, UUID); return 0; }
int nvmlDeviceGetProcessUtilization(void *gpu, void *list, int *count) { *count = 0; return 0; }

int nvmlDeviceGetComputeRunningProcesses(void *gpu, int *count, uint64_t *list) {
  *count = has_context;
  list[0] = getpid();
  list[1] = 0;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(void *gpu, int *count, uint64_t *list) {
  return nvmlDeviceGetComputeRunningProcesses(gpu, count, list);
}
