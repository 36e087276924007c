// Compiled into a patched ggml-cpu. It passes ggml's functions to Ternel, because a static build has no dlsym.
#include "ggml-ternel.h"

#include "arch-fallback.h"
#include "ggml-backend.h"
#include "ggml-quants.h"
#include "quants.h"

#include <stdint.h>
#include <string.h>

// Ternel's side is src/integration/patch.rs.
typedef void * (*ternel_lookup)(const char * name);
bool ternel_ggml_graph_compute(ternel_lookup lookup, struct ggml_cgraph * graph, struct ggml_cplan * plan, enum ggml_status * status);
bool ternel_ggml_keeps_plain(ternel_lookup lookup, const struct ggml_tensor * op);
void ternel_ggml_vec_dot_q2_0(ternel_lookup lookup, int n, float * s, size_t bs, const void * vx, size_t bx, const void * vy, size_t by, int nrc);

#define FUNCTION(name) { #name, (void (*)(void)) name }

static void * lookup(const char * name) {
    const struct {
        const char * name;
        void (*address)(void);
    } functions[] = {
        FUNCTION(dequantize_row_q2_0),
        FUNCTION(ggml_backend_buffer_free),
        FUNCTION(ggml_backend_buffer_get_usage),
        FUNCTION(ggml_backend_buffer_is_host),
        FUNCTION(ggml_backend_cpu_buffer_from_ptr),
        FUNCTION(ggml_backend_cpu_set_use_ref),
        FUNCTION(ggml_blck_size),
        FUNCTION(ggml_build_forward_expand),
        FUNCTION(ggml_cpu_has_avx2),
        FUNCTION(ggml_cpu_has_neon),
        FUNCTION(ggml_custom_4d),
        FUNCTION(ggml_free),
        FUNCTION(ggml_get_data),
        FUNCTION(ggml_get_name),
        FUNCTION(ggml_get_type_traits_cpu),
        FUNCTION(ggml_graph_add_node),
        FUNCTION(ggml_graph_compute),
        FUNCTION(ggml_graph_n_nodes),
        FUNCTION(ggml_graph_node),
        FUNCTION(ggml_graph_overhead_custom),
        FUNCTION(ggml_graph_plan),
        FUNCTION(ggml_init),
        FUNCTION(ggml_is_numa),
        FUNCTION(ggml_mul_mat_id),
        FUNCTION(ggml_nbytes),
        FUNCTION(ggml_new_graph_custom),
        FUNCTION(ggml_new_tensor_4d),
        FUNCTION(ggml_op_desc),
        FUNCTION(ggml_scale_inplace),
        FUNCTION(ggml_set_name),
        FUNCTION(ggml_tensor_overhead),
        FUNCTION(ggml_type_name),
        FUNCTION(ggml_type_size),
        FUNCTION(ggml_vec_dot_q2_0_q8_0),
        FUNCTION(ggml_vec_dot_q2_0_q8_0_generic),
    };
    for (size_t i = 0; i < sizeof(functions) / sizeof(functions[0]); i++) {
        if (strcmp(name, functions[i].name) == 0) {
            return (void *) (uintptr_t) functions[i].address;
        }
    }
    return NULL;
}

bool ggml_ternel_graph_compute(struct ggml_cgraph * graph, struct ggml_cplan * plan, enum ggml_status * status) {
    return ternel_ggml_graph_compute(lookup, graph, plan, status);
}

bool ggml_ternel_keeps_plain(const struct ggml_tensor * op) {
    return ternel_ggml_keeps_plain(lookup, op);
}

void ggml_ternel_vec_dot_q2_0(int n, float * s, size_t bs, const void * vx, size_t bx, const void * vy, size_t by, int nrc) {
    ternel_ggml_vec_dot_q2_0(lookup, n, s, bs, vx, bx, vy, by, nrc);
}
