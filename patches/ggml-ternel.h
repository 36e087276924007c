// The functions that a patched llama.cpp calls.
#pragma once

#include "ggml-cpu.h"

#ifdef __cplusplus
extern "C" {
#endif

// Returns whether it has computed the graph and set the status.
bool ggml_ternel_graph_compute(struct ggml_cgraph * graph, struct ggml_cplan * plan, enum ggml_status * status);
// Returns whether the op's weights must stay out of a buffer that would repack them.
bool ggml_ternel_keeps_plain(const struct ggml_tensor * op);
void ggml_ternel_vec_dot_q2_0(int n, float * s, size_t bs, const void * vx, size_t bx, const void * vy, size_t by, int nrc);

#ifdef __cplusplus
}
#endif
