// Computes a Q2_0 matmul with each form of scale that ggml 1.2 passes as further sources, and the same matmul without it.
//
// Each line is "FORM: RESULT". RESULT is `scaled` if every element has the bits of the unscaled one times its scale,
// `unscaled` if the scale had no effect, and otherwise `wrong`.
//
// With -DEMULATE_SCALES and -rdynamic, the program adds those forms to a host that predates them.
#include "random.h"

#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>

enum { ROW_LENGTH = 512, MAX_ROW_LENGTH = 1024, CHANNEL_COUNT = 40, EXPERT_COUNT = 5, USED_EXPERT_COUNT = 2, TOKEN_COUNT = 7 };

static bool is_routed(const struct ggml_tensor *op) { return op->op == GGML_OP_MUL_MAT_ID; }

// The expert of the result's row `row`, or 0 for a dense matmul.
static int64_t get_expert(const struct ggml_tensor *op, int64_t row) { return is_routed(op) ? ((int32_t *) op->src[2]->data)[row] : 0; }

static float get_scale(const struct ggml_tensor *op, int64_t row, int64_t channel) {
    const struct ggml_tensor *scales = op->src[2 + is_routed(op)];
    const float *values = scales->data;
    if (ggml_nelements(scales) == 1) return values[0];
    return is_routed(op) && scales->ne[1] == 1 ? values[get_expert(op, row)] : values[get_expert(op, row) * op->ne[0] + channel];
}

#ifdef EMULATE_SCALES
// Interposes the function that ggml's CPU backend offers each node to first. `params` starts with the thread's index.
bool ggml_cpu_extra_compute_forward(const int *params, struct ggml_tensor *op) {
    if ((op->op != GGML_OP_MUL_MAT && !is_routed(op)) || !op->src[2 + is_routed(op)]) return false;
    const struct ggml_tensor *weights = op->src[0], *input = op->src[1];
    const int64_t row_length = input->ne[0];
    GGML_ASSERT(row_length <= MAX_ROW_LENGTH);
    for (int64_t row = 0; *params == 0 && row < ggml_nrows(op); row++) {
        float activations[MAX_ROW_LENGTH], quantized[MAX_ROW_LENGTH], weight_row[MAX_ROW_LENGTH];
        ggml_get_type_traits(GGML_TYPE_Q8_0)->from_float_ref((float *) input->data + row * row_length, quantized, row_length);
        ggml_get_type_traits(GGML_TYPE_Q8_0)->to_float(quantized, activations, row_length);
        const int64_t matrix = is_routed(op) ? get_expert(op, row) : row * weights->ne[2] / ggml_nrows(op);
        for (int64_t channel = 0; channel < op->ne[0]; channel++) {
            const char *blocks = (char *) weights->data + matrix * weights->nb[2] + channel * weights->nb[1];
            ggml_get_type_traits(weights->type)->to_float(blocks, weight_row, row_length);
            float sum = 0;
            for (int64_t index = 0; index < row_length; index++) sum += weight_row[index] * activations[index];
            ((float *) op->data)[row * op->ne[0] + channel] = sum * get_scale(op, row, channel);
        }
    }
    return true;
}
#endif

static struct ggml_tensor *create_floats(struct ggml_context *context, int ne0, int ne1, int ne2) {
    static uint64_t random_state = 1;
    struct ggml_tensor *tensor = ggml_new_tensor_3d(context, GGML_TYPE_F32, ne0, ne1, ne2);
    for (int64_t index = 0; index < ggml_nelements(tensor); index++) ((float *) tensor->data)[index] = draw_float(&random_state);
    return tensor;
}

static void run_case(ggml_backend_t backend, const char *form, int expert_count, int scale_ne0, int scale_ne1, bool has_input_scale) {
    struct ggml_context *context = ggml_init((struct ggml_init_params) {4 << 20, NULL, false});
    struct ggml_tensor *floats = create_floats(context, ROW_LENGTH, CHANNEL_COUNT, expert_count);
    struct ggml_tensor *weights = ggml_new_tensor(context, GGML_TYPE_Q2_0, 3, floats->ne);
    ggml_get_type_traits(weights->type)->from_float_ref(floats->data, weights->data, ggml_nelements(floats));
    struct ggml_tensor *input = create_floats(context, ROW_LENGTH, USED_EXPERT_COUNT, TOKEN_COUNT);
    struct ggml_tensor *ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, USED_EXPERT_COUNT, TOKEN_COUNT);
    for (int index = 0; index < ggml_nelements(ids); index++) ((int32_t *) ids->data)[index] = index * 3 % EXPERT_COUNT;

    struct ggml_cgraph *graph = ggml_new_graph(context);
    struct ggml_tensor *results[2];
    for (int index = 0; index < 2; index++) {
        results[index] = expert_count > 1 ? ggml_mul_mat_id(context, weights, input, ids) : ggml_mul_mat(context, weights, input);
        ggml_build_forward_expand(graph, results[index]);
    }
    struct ggml_tensor *op = results[1];
    op->src[2 + is_routed(op)] = create_floats(context, scale_ne0, scale_ne1, 1);
    if (has_input_scale) op->src[3 + is_routed(op)] = create_floats(context, 1, 1, 1);
    GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);

    const float *unscaled = results[0]->data, *actual = op->data;
    bool is_scaled = true, is_unscaled = true;
    for (int64_t index = 0; index < ggml_nelements(op); index++) {
        const float expected = unscaled[index] * get_scale(op, index / CHANNEL_COUNT, index % CHANNEL_COUNT);
        // The host's own rounding differs from Ternel's in the last bits.
        const float difference = actual[index] - unscaled[index];
        is_scaled &= actual[index] == expected, is_unscaled &= difference * difference < 1e-6f;
    }
    printf("%s: %s\n", form, is_scaled ? "scaled" : is_unscaled ? "unscaled" : "wrong");
    ggml_free(context);
}

int main(void) {
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(HOST_DIRECTORY);
    ggml_backend_t backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    for (int has_input_scale = 0; has_input_scale < 2; has_input_scale++) {
        run_case(backend, "dense scalar", 1, 1, 1, has_input_scale);
        run_case(backend, "dense per channel", 1, CHANNEL_COUNT, 1, has_input_scale);
        run_case(backend, "routed scalar", EXPERT_COUNT, 1, 1, has_input_scale);
        run_case(backend, "routed per expert", EXPERT_COUNT, EXPERT_COUNT, 1, has_input_scale);
        run_case(backend, "routed per channel and expert", EXPERT_COUNT, CHANNEL_COUNT, EXPERT_COUNT, has_input_scale);
    }
    return fflush(stdout);
}
