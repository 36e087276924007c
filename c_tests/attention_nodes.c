// Computes attention from separate nodes, as llama.cpp does without flash attention, with several memory layouts.
//
// Each line is "CASE: RESULT SCORES". RESULT is `same` if the result has the bits of FLASH_ATTN_EXT, `close` if it is
// within 0.01 of it, and otherwise `wrong`. SCORES is `stored` if the softmax is in memory afterwards, else `skipped`.
#include "random.h"

#include <ggml-backend.h>
#include <ggml.h>
#include <math.h>
#include <stdio.h>

enum { HEAD_DIM = 64, CELL_COUNT = 300, TOKEN_COUNT = 9, HEAD_COUNT = 4, KV_HEAD_COUNT = 2 };

enum {
    // A later node overwrites the softmax's first element, as ggml's allocator may do once the softmax is dead.
    OVERWRITES_SCORES = 1,
    RESULT_OVER_QUERIES = 2,
    SCORES_ARE_OUTPUT = 4,
    HAS_SECOND_READER = 8,
    SOFTMAX_OVER_QUERIES = 16,
    HAS_ALIBI_AND_SINKS = 32,
};

static struct ggml_tensor *create_random(struct ggml_context *context, enum ggml_type type, int ne0, int ne1, int ne2) {
    static uint64_t random_state = 1;
    struct ggml_tensor *tensor = ggml_new_tensor_3d(context, type, ne0, ne1, ne2);
    for (int64_t index = 0; index < ggml_nelements(tensor); index++) {
        if (type == GGML_TYPE_F32) ((float *) tensor->data)[index] = draw_float(&random_state);
        else ((ggml_fp16_t *) tensor->data)[index] = ggml_fp32_to_fp16(draw_float(&random_state));
    }
    return tensor;
}

static void compute_graph(ggml_backend_t backend, struct ggml_context *context, struct ggml_tensor **results, int result_count) {
    struct ggml_cgraph *graph = ggml_new_graph(context);
    for (int index = 0; index < result_count; index++)
        if (results[index]) ggml_build_forward_expand(graph, results[index]);
    GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
}

static void run_case(ggml_backend_t backend, const char *name, int options) {
    struct ggml_context *context = ggml_init((struct ggml_init_params) {8 << 20, NULL, false});
    // The queries are the start of a buffer that could hold the scores.
    struct ggml_tensor *buffer = create_random(context, GGML_TYPE_F32, CELL_COUNT, TOKEN_COUNT, HEAD_COUNT);
    struct ggml_tensor *queries = ggml_new_tensor_3d(context, GGML_TYPE_F32, HEAD_DIM, HEAD_COUNT, TOKEN_COUNT);
    queries->data = buffer->data;
    queries = ggml_permute(context, queries, 0, 2, 1, 3);
    struct ggml_tensor *keys = create_random(context, GGML_TYPE_F16, HEAD_DIM, CELL_COUNT, KV_HEAD_COUNT);
    struct ggml_tensor *values = create_random(context, GGML_TYPE_F16, CELL_COUNT, HEAD_DIM, KV_HEAD_COUNT);
    struct ggml_tensor *sinks = options & HAS_ALIBI_AND_SINKS ? create_random(context, GGML_TYPE_F32, HEAD_COUNT, 1, 1) : NULL;
    struct ggml_tensor *mask = ggml_new_tensor_2d(context, GGML_TYPE_F32, CELL_COUNT, TOKEN_COUNT);
    for (int index = 0; index < CELL_COUNT * TOKEN_COUNT; index++) {
        const int distance = 270 + index / CELL_COUNT - index % CELL_COUNT;
        ((float *) mask->data)[index] = distance < 0 ? -INFINITY : sinks ? (float) -distance : 0;
    }
    const float scale = 0.5f, max_bias = sinks ? 8 : 0;

    struct ggml_tensor *flash_values = ggml_cont(context, ggml_transpose(context, values)), *flash_mask = ggml_cast(context, mask, GGML_TYPE_F16);
    struct ggml_tensor *expected = ggml_flash_attn_ext(context, queries, keys, flash_values, flash_mask, scale, max_bias, 0);
    ggml_flash_attn_ext_add_sinks(expected, sinks);
    compute_graph(backend, context, &expected, 1);

    struct ggml_tensor *scores = ggml_mul_mat(context, keys, queries);
    struct ggml_tensor *softmax = ggml_soft_max_ext(context, scores, mask, scale, max_bias);
    ggml_soft_max_add_sinks(softmax, sinks);
    struct ggml_tensor *product = ggml_mul_mat(context, values, softmax);
    struct ggml_tensor *actual = ggml_cont(context, ggml_permute(context, product, 0, 2, 1, 3));
    struct ggml_tensor *overwrite = ggml_scale(context, create_random(context, GGML_TYPE_F32, 1, 1, 1), 2);
    memset(scores->data, 0, ggml_nbytes(scores));
    overwrite->data = softmax->data = options & SOFTMAX_OVER_QUERIES ? buffer->data : scores->data;
    if (options & RESULT_OVER_QUERIES) actual->src[0]->data = product->data = buffer->data;
    if (options & SCORES_ARE_OUTPUT) ggml_set_output(softmax);
    struct ggml_tensor *second_reader = options & HAS_SECOND_READER ? ggml_sum_rows(context, softmax) : NULL;
    compute_graph(backend, context, (struct ggml_tensor *[]) {actual, second_reader, options & OVERWRITES_SCORES ? overwrite : NULL}, 3);

    bool is_close = true;
    for (int64_t index = 0; index < ggml_nelements(actual); index++)
        is_close &= fabsf(((float *) actual->data)[index] - ((float *) expected->data)[index]) < 0.01f;
    float last_row_sum = 0;
    for (int cell = 0; cell < CELL_COUNT; cell++) last_row_sum += ((float *) softmax->data)[ggml_nelements(softmax) - 1 - cell];
    const char *result = memcmp(actual->data, expected->data, ggml_nbytes(actual)) == 0 ? "same" : is_close ? "close" : "wrong";
    printf("%s: %s %s\n", name, result, fabsf(last_row_sum - 1) < 1e-4f ? "stored" : last_row_sum == 0 ? "skipped" : "wrong");
    ggml_free(context);
}

// Makes Ternel treat the process as one that runs a ternary model.
static void compute_ternary_matmul(ggml_backend_t backend) {
    struct ggml_context *context = ggml_init((struct ggml_init_params) {1 << 20, NULL, false});
    struct ggml_tensor *weights = ggml_new_tensor_2d(context, GGML_TYPE_Q2_0, 256, 16);
    memset(weights->data, 0, ggml_nbytes(weights));
    struct ggml_tensor *result = ggml_mul_mat(context, weights, create_random(context, GGML_TYPE_F32, 256, 1, 1));
    compute_graph(backend, context, &result, 1);
    ggml_free(context);
}

int main(void) {
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(HOST_DIRECTORY);
    ggml_backend_t backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    run_case(backend, "live scores without ternary weights", 0);
    compute_ternary_matmul(backend);
    run_case(backend, "dead scores", OVERWRITES_SCORES);
    run_case(backend, "ALiBi and sinks", OVERWRITES_SCORES | HAS_ALIBI_AND_SINKS);
    run_case(backend, "result over queries", OVERWRITES_SCORES | RESULT_OVER_QUERIES);
    run_case(backend, "live scores", 0);
    run_case(backend, "live scores and result over queries", RESULT_OVER_QUERIES);
    run_case(backend, "scores as output", OVERWRITES_SCORES | SCORES_ARE_OUTPUT);
    run_case(backend, "second reader", OVERWRITES_SCORES | HAS_SECOND_READER);
    run_case(backend, "live scores over queries", SOFTMAX_OVER_QUERIES);
    return fflush(stdout);
}
