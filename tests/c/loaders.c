// Initializes the Vulkan, EGL and OpenCL loaders, and loads the libraries named by the arguments.
// Without a GPU the drivers find no device, so the caller reads from LD_DEBUG which were
// initialized.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *load_library(const char *name) {
  void *library = dlopen(name, RTLD_NOW);
  if (!library) {
    fprintf(stderr, "%s\n", dlerror());
    exit(1);
  }
  return library;
}

int main(int argc, char **argv) {
  unsigned count = 0;
  int (*list_extensions)(const char *, unsigned *, void *) =
      dlsym(load_library("libvulkan.so.1"), "vkEnumerateInstanceExtensionProperties");
  list_extensions(NULL, &count, NULL);

  void *(*get_display)(void *) = dlsym(load_library("libEGL.so.1"), "eglGetDisplay");
  get_display(NULL);

  int (*list_platforms)(unsigned, void *, unsigned *) = dlsym(load_library("libOpenCL.so.1"), "clGetPlatformIDs");
  list_platforms(0, NULL, &count);

  for (int index = 1; index < argc; index++) load_library(argv[index]);
}
