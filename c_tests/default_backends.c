// Loads backends from ggml's default search path, as llama.cpp's programs do, and prints the CPU device's library.
//
// With -DUNRESOLVED_VARIANT it is instead a CPU variant with a high score that calls a function which no ggml has.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ggml-backend.h>
#include <stdio.h>

#ifdef UNRESOLVED_VARIANT
void *ggml_function_of_another_release(void);
int ggml_backend_score(void) { return 1 << 20; }
void *ggml_backend_init(void) { return ggml_function_of_another_release(); }
#else
int main(void) {
    ggml_backend_load_all();
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    Dl_info library;
    GGML_ASSERT(device && dladdr(*(void **) device, &library) && ggml_backend_dev_init(device, NULL));
    return puts(library.dli_fname) < 0;
}
#endif
