// A preloaded mock that makes llama.cpp run as with `--numa distribute` on two nodes, each of which has every CPU.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define NODE_PREFIX "/sys/devices/system/node/node"

int stat(const char *path, struct stat *status) {
    const size_t length = strlen(NODE_PREFIX);
    if (strncmp(path, NODE_PREFIX, length)) return fstatat(AT_FDCWD, path, status, 0);
    return path[length] == '0' || path[length] == '1' ? fstatat(AT_FDCWD, "/", status, 0) : -1;
}

void llama_backend_init(void) {
    void (*init_backend)(void), (*init_numa)(int);
    *(void **) &init_backend = dlsym(RTLD_NEXT, "llama_backend_init");
    *(void **) &init_numa = dlsym(RTLD_NEXT, "llama_numa_init");
    init_backend();
    init_numa(1);
}
