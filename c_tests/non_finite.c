// Computes each op with one extreme value in one operand, and prints which elements of the result are finite.
//
// Each line is "OP source=INDEX value=VALUE: FLAGS", with one flag per element: 1 if it is finite, otherwise 0.
#include "random.h"

#include <ggml-backend.h>
#include <ggml.h>
#include <math.h>
#include <stdio.h>

enum { ROW_LENGTH = 256, HEAD_DIM = 64, CELL_COUNT = 1024 };

// The first value is ordinary. 1e5 overflows F16, and 1e7 overflows the F16 scale of a Q8_0 block.
static const float VALUES[] = {0.5f, INFINITY, -INFINITY, NAN, 1e30f, -1e30f, 1e7f, 1e5f, -1e5f, 100, -100, 1e-40f};

typedef struct {
    struct ggml_context *context;
    uint64_t random_state;
    // The source with the index `extreme_source` gets `extreme_value`.
    int source_count, extreme_source;
    float extreme_value;
} Case;

// The next source of the op: random values, with the extreme value in the middle row if this source is selected.
static struct ggml_tensor *create_source(Case *test, enum ggml_type type, int row_length, int row_count) {
    static float values[HEAD_DIM * CELL_COUNT];
    struct ggml_tensor *source = ggml_new_tensor_2d(test->context, type, row_length, row_count);
    for (int index = 0; index < row_length * row_count; index++) values[index] = draw_float(&test->random_state);
    if (test->source_count++ == test->extreme_source) values[row_count / 2 * row_length + row_length / 3] = test->extreme_value;
    if (type == GGML_TYPE_F32) memcpy(source->data, values, ggml_nbytes(source));
    else ggml_get_type_traits(type)->from_float_ref(values, source->data, row_length * row_count);
    return source;
}

static struct ggml_tensor *build_attention(Case *test, enum ggml_type cache_type, int token_count, float softcap, bool has_sinks) {
    struct ggml_tensor *queries = create_source(test, GGML_TYPE_F32, HEAD_DIM, token_count);
    struct ggml_tensor *keys = create_source(test, cache_type, HEAD_DIM, CELL_COUNT);
    struct ggml_tensor *values = create_source(test, cache_type, HEAD_DIM, CELL_COUNT);
    struct ggml_tensor *mask = create_source(test, GGML_TYPE_F16, CELL_COUNT, token_count);
    struct ggml_tensor *result = ggml_flash_attn_ext(test->context, queries, keys, values, mask, 0.125f, 0, softcap);
    if (has_sinks) ggml_flash_attn_ext_add_sinks(result, create_source(test, GGML_TYPE_F32, 1, 1));
    return result;
}

static struct ggml_tensor *build_delta_net(Case *test) {
    struct ggml_tensor *sources[6];
    for (int index = 0; index < 6; index++) {
        const int row_length = index == 3 || index == 4 ? 1 : HEAD_DIM, row_count = index == 5 ? HEAD_DIM : 1;
        sources[index] = create_source(test, GGML_TYPE_F32, row_length, row_count);
    }
    return ggml_gated_delta_net(test->context, sources[0], sources[1], sources[2], sources[3], sources[4], sources[5], 1);
}

static struct ggml_tensor *build_rope(Case *test, struct ggml_tensor *input) {
    struct ggml_tensor *position = ggml_new_tensor_1d(test->context, GGML_TYPE_I32, 1);
    *(int32_t *) position->data = 7;
    return ggml_rope(test->context, input, position, ROW_LENGTH, GGML_ROPE_TYPE_NEOX);
}

// Returns the op with this index and sets `name`, or returns NULL after the last op.
static struct ggml_tensor *build_op(Case *test, int op_index, const char **name) {
    struct ggml_context *context = test->context;
#define OP(text, expression) if (op_index-- == 0) return *name = text, expression
#define ROW create_source(test, GGML_TYPE_F32, ROW_LENGTH, 1)
    OP("attention", build_attention(test, GGML_TYPE_F16, 1, 0, false));
    OP("attention_batch", build_attention(test, GGML_TYPE_F16, 9, 0, false));
    OP("attention_softcap", build_attention(test, GGML_TYPE_F16, 2, 30, false));
    OP("attention_sinks", build_attention(test, GGML_TYPE_F16, 2, 0, true));
    OP("attention_f32", build_attention(test, GGML_TYPE_F32, 2, 0, true));
    OP("attention_q8_0", build_attention(test, GGML_TYPE_Q8_0, 2, 0, true));
    OP("delta_net", build_delta_net(test));
    OP("rope", build_rope(test, ROW));
    OP("float_matmul", ggml_mul_mat(context, create_source(test, GGML_TYPE_F16, ROW_LENGTH, 8), ROW));
    OP("ssm_conv", ggml_ssm_conv(context, create_source(test, GGML_TYPE_F32, 6, 16), create_source(test, GGML_TYPE_F32, 4, 16)));
    OP("div", ggml_div(context, ROW, ROW));
    OP("scale_by_zero", ggml_scale(context, ROW, 0));
    OP("clamp", ggml_clamp(context, ROW, -1, 1));
    OP("sigmoid", ggml_sigmoid(context, ROW));
    OP("silu", ggml_silu(context, ROW));
    OP("softplus", ggml_softplus(context, ROW));
    OP("swiglu", ggml_swiglu_split(context, ROW, ROW));
    OP("swiglu_clamp", ggml_swiglu_clamp(context, ROW, ROW, 7));
    OP("rms_norm", ggml_rms_norm(context, ROW, 1e-6f));
    OP("l2_norm", ggml_l2_norm(context, ROW, 1e-6f));
    OP("soft_max", ggml_soft_max(context, ROW));
    OP("sum_rows", ggml_sum_rows(context, ROW));
    return NULL;
}

// Computes and prints one case. Returns the op's number of sources, or 0 if there is no such op.
static int run_case(ggml_backend_t backend, int op_index, int extreme_source, float extreme_value) {
    Case test = {ggml_init((struct ggml_init_params) {4 << 20, NULL, false}), 1, 0, extreme_source, extreme_value};
    const char *name;
    struct ggml_tensor *result = build_op(&test, op_index, &name);
    if (result) {
        struct ggml_cgraph *graph = ggml_new_graph(test.context);
        ggml_build_forward_expand(graph, result);
        GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
        printf("%s source=%d value=%g: ", name, extreme_source, extreme_value);
        for (int64_t index = 0; index < ggml_nelements(result); index++) putchar(isfinite(((float *) result->data)[index]) ? '1' : '0');
        putchar('\n');
    }
    ggml_free(test.context);
    return test.source_count;
}

int main(void) {
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(HOST_DIRECTORY);
    ggml_backend_t backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    for (int op_index = 0, source_count; (source_count = run_case(backend, op_index, 0, VALUES[0])) > 0; op_index++)
        for (int source = 0; source < source_count; source++)
            for (size_t index = 1; index < sizeof VALUES / sizeof *VALUES; index++) run_case(backend, op_index, source, VALUES[index]);
    return fflush(stdout);
}
