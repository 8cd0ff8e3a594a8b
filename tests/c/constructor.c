// A library that launches kernels from its constructor, while its thread holds the loader's lock.
#include <unistd.h>

int cuInit(), cuDevicePrimaryCtxRetain(), cuLaunchKernel();

__attribute__((constructor)) static void launch_at_load(void) {
  void *context;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, 0);
  for (long kernel = 1; kernel <= 3; kernel++) {
    cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0L, 0L, 0L);
    // Longer than the poll interval of the limiter's background thread.
    usleep(150000);
  }
}
