// A second preloaded library, which relies on RTLD_NEXT resolving to the library after itself.
#include <dlfcn.h>
#include <stdio.h>

int puts(const char *text) {
  int (*next)(const char *) = dlsym(RTLD_NEXT, "puts");
  fputs(next == puts ? " looped" : " wrapped", stdout);
  return next == puts ? -1 : next(text);
}
