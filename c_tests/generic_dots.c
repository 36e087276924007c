// A preload library that redirects a host's ternary dot products to its generic C, which is the oracle for whole graphs.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ternel.h>

static ternel_ggml_vec_dot *find_host_function(void *caller, const char *generic_name, const char *fallback_name) {
    Dl_info info;
    dladdr(caller, &info);
    void *host = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD), *function = dlsym(host, generic_name);
    return function ? function : dlsym(host, fallback_name);
}

#define REDIRECT_TO_GENERIC(name)                                                                           \
    void name(int n, float *s, size_t bs, const void *vx, size_t bx, const void *vy, size_t by, int nrc) { \
        static ternel_ggml_vec_dot *_Atomic generic;                                                        \
        if (!generic) generic = find_host_function(__builtin_return_address(0), #name "_generic", #name);   \
        generic(n, s, bs, vx, bx, vy, by, nrc);                                                             \
    }

REDIRECT_TO_GENERIC(ggml_vec_dot_q2_0_q8_0)
REDIRECT_TO_GENERIC(ggml_vec_dot_q1_0_q8_0)
REDIRECT_TO_GENERIC(ggml_vec_dot_tq1_0_q8_K)
REDIRECT_TO_GENERIC(ggml_vec_dot_tq2_0_q8_K)
