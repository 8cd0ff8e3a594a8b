// A program that is linked to libcuda.so.1. The first argument selects what it does:
//
// start          creates a context and exits
// allocate MIB   prints the result code of one allocation
// churn          allocates, frees, queries and launches on two threads, and forks, until killed
// time           prints the mean duration of each call, in nanoseconds
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef int LaunchFunction(void *, int, int, int, int, int, int, int, void *, void *, void *);
LaunchFunction cuLaunchKernel;
int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemFree_v2(uint64_t), cuMemGetInfo_v2(size_t *, size_t *);

static LaunchFunction *launch_function = cuLaunchKernel;

static int allocate_and_free(void) {
  uint64_t address;
  return cuMemAlloc_v2(&address, 4096) ?: cuMemFree_v2(address);
}

static int query_memory(void) {
  size_t free, total;
  return cuMemGetInfo_v2(&free, &total);
}

static int launch_kernel(void) { return launch_function((void *)1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0); }

static void *run_churn_loop(void *should_fork) {
  for (long iteration = 1;; iteration++) {
    if (allocate_and_free() || query_memory() || launch_kernel()) exit(1);
    if (should_fork && iteration % 1000 == 0) {
      int status;
      if (!fork()) _exit(allocate_and_free() || query_memory());
      if (wait(&status) < 0 || status) exit(1);
    }
  }
}

static double get_time_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

static void time_calls(int (*call)(void)) {
  double start_ns = get_time_ns();
  long call_count = 0;
  for (; get_time_ns() - start_ns < 1e8; call_count += 1000)
    for (int i = 0; i < 1000; i++)
      if (call()) exit(1);
  printf("%f\n", (get_time_ns() - start_ns) / call_count);
}

int main(int argc, char **argv) {
  void *context;
  uint64_t address;
  pthread_t thread;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
  if (!strcmp(argv[1], "allocate")) printf("%d\n", cuMemAlloc_v2(&address, atol(argv[2]) << 20));
  if (!strcmp(argv[1], "churn")) {
    pthread_create(&thread, 0, run_churn_loop, 0);
    puts("0");
    fflush(stdout);
    run_churn_loop(&thread);
  }
  if (!strcmp(argv[1], "time")) {
    time_calls(allocate_and_free);
    time_calls(query_memory);
    time_calls(launch_kernel);
    launch_function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel");
    time_calls(launch_kernel);
    for (int i = 0; i < 10000; i++) cuMemAlloc_v2(&address, 4096);
    time_calls(allocate_and_free);
  }
  return 0;
}
