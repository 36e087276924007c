// Loads a library, calls a dot product, and unloads it. Exits with 0 if it was unmapped: reload LIBRARY.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ternel.h>

int main(int argc, char **argv) {
    static const unsigned char zeros[68];
    float result = 1;
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    ggml_vec_dot_q2_0_q8_0(64, &result, 0, zeros, 0, zeros, 0, 1);
    return !library || result != 0 || dlclose(library) != 0 || dlopen(argv[argc - 1], RTLD_NOW | RTLD_NOLOAD);
}
