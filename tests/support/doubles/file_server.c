/* Preloaded, it puts the paths under TEST_SERVED on a file server that is down while the file TEST_OUTAGE
   exists. As on a hard NFS mount, a call then waits for the server, and only a fatal signal ends it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void await_server(const char *path) {
  const char *served = getenv("TEST_SERVED"), *outage = getenv("TEST_OUTAGE");
  if (!path || !served || !outage || strncmp(path, served, strlen(served))) return;
  while (syscall(SYS_faccessat, AT_FDCWD, outage, F_OK) == 0) usleep(20000);
}

/* Every argument of these calls fits an integer register, so one signature serves them all. */
#define SERVED(name, path)                                                       \
  long served_##name(long a, long b, long c, long d) __asm__(#name);             \
  long served_##name(long a, long b, long c, long d) {                           \
    await_server((const char *)path);                                            \
    return ((long (*)(long, long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c, d); \
  }

SERVED(access, a)
SERVED(execv, a)
SERVED(execve, a)
SERVED(lstat64, a)
SERVED(open64, a)
SERVED(opendir, a)
SERVED(readlink, a)
SERVED(stat64, a)
SERVED(statvfs64, a)
/* Before glibc 2.33. */
SERVED(__lxstat64, b)
SERVED(__xstat64, b)
