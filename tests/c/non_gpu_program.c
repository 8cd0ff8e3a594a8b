// A program that uses no GPU. Its output must be the same with and without the limiter.
#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>

static int count_entries(const char *path) {
  int count = 0;
  DIR *directory = opendir(path);
  while (readdir(directory)) count++;
  closedir(directory);
  return count;
}

int main(void) {
  struct sigaction action;
  printf("threads %d, descriptors %d, umask %o, handlers", count_entries("/proc/self/task"), count_entries("/proc/self/fd"), umask(0));
  for (int signal = 1; signal < 32; signal++)
    if (!sigaction(signal, 0, &action) && action.sa_handler != SIG_DFL) printf(" %d", signal);
#ifdef WITH_DLSYM
  void *libm = dlopen("libm.so.6", RTLD_NOW);
  void *handles[] = {libm, RTLD_DEFAULT, dlopen(0, RTLD_NOW)};
  const char *names[] = {"cos", "cuInit", "cuMemAlloc_v2", "nvmlDeviceGetMemoryInfo", "curl_easy_init", "cudnnCreate", ""};
  for (int handle = 0; handle < 3; handle++)
    for (int name = 0; name < 7; name++) {
      int found = dlsym(handles[handle], names[name]) != 0;
      printf(", %s %d %d", names[name], found, dlerror() != 0);
    }
  printf(", next %d %d", dlsym(RTLD_NEXT, "puts") != 0, dlsym(RTLD_NEXT, "puts") != 0);
#endif
  return puts("") < 0;
}
