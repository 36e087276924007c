// A preload library that loads a host's backends at startup, for programs such as test-llama-archs that do not.
#include <ggml-backend.h>

__attribute__((constructor)) static void load_backends(void) { ggml_backend_load_all_from_path(HOST_DIRECTORY); }
