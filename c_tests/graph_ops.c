// Runs seeded MUL_MAT and MUL_MAT_ID graphs in a real ggml, and prints a hash of each result.
//
//   graph_ops MODE TYPE...
//
// MODE is "plain", or any of these joined by commas:
//   skips      some expert ids are -1         repack   the weights go in the host's extra buffer type
//   precise    the ops ask for f32 inputs     twice    two contexts compute offset once, and must agree
//   ask        only prints whether the CPU device would have the weights put in the extra buffer type
//   ragged     lengths are an odd number of blocks     light    for an emulator: few rows and threads
#include "random.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { CASES = 48 };

typedef struct {
    const char *mode;
    enum ggml_type type;
    uint64_t hashes[CASES];
} Run;

static void *get_cpu_function(const char *name) {
    return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)), name);
}

static void fill_weights(uint64_t *state, struct ggml_tensor *tensor, int with_code_3) {
    const char *name = ggml_type_name(tensor->type);
    const size_t size = ggml_type_size(tensor->type), count = ggml_nbytes(tensor) / size;
    const size_t scale_offset = strstr(name, "tq") ? size - 2 : 0;
    uint8_t *bytes = malloc(count * size);
    fill_random_blocks(state, bytes, count, size, scale_offset, 0);
    for (size_t i = 0; i < count * size && strstr(name, "q2_0") && !with_code_3; i++)
        if (i % size / 2 != scale_offset / 2) bytes[i] &= (uint8_t) ~((bytes[i] & 0x55) << 1);
    ggml_backend_tensor_set(tensor, bytes, 0, count * size);
    free(bytes);
}

static void fill_input(uint64_t *state, struct ggml_tensor *tensor) {
    if (tensor->type == GGML_TYPE_Q8_0) {
        fill_random_blocks(state, tensor->data, ggml_nbytes(tensor) / 34, 34, 0, 0);
        // No quantizer makes -128, and the host's kernels cannot negate it.
        for (size_t offset = 0; offset < ggml_nbytes(tensor); offset++) ((int8_t *) tensor->data)[offset] += offset % 34 > 1 && ((int8_t *) tensor->data)[offset] == -128;
    } else if (tensor->type == GGML_TYPE_Q8_K) {
        fill_random_blocks(state, tensor->data, ggml_nbytes(tensor) / 292, 292, 0, 0);
        for (int8_t *block = tensor->data; block < (int8_t *) tensor->data + ggml_nbytes(tensor); block += 292) {
            *(float *) block = draw_float(state);
            // The sums of each 16 values, on which the host's kernels rely.
            int16_t *sums = memset(block + 260, 0, 32);
            for (int i = 0; i < 256; i++) sums[i / 16] += block[4 + i];
        }
    } else {
        for (int64_t i = 0; i < ggml_nelements(tensor); i++)
            ((float *) tensor->data)[i] = draw_float(state) * (draw_below(state, 999) ? 1 : 1e5f);
    }
}

static uint64_t run_case(const Run *run, ggml_backend_t backend, int case_index) {
    static const int thread_counts[] = {1, 2, 3, 2, 7, 1, 16, 64}, token_counts[] = {1, 1, 2, 3, 5, 9, 16, 17, 31, 45, 70};
    uint64_t state = (uint64_t) case_index;
    const int repack = strstr(run->mode, "repack") != NULL, is_routed = case_index % 3 == 2, is_light = strstr(run->mode, "light") != NULL;
    const int is_large = case_index % 16 < 3 && !is_light;
    const int is_view = !repack && draw_below(&state, 2), is_quantized = !repack && draw_below(&state, 4) == 0;
    const char *name = ggml_type_name(run->type);
    const int uses_q8_k = !strncmp(name, "tq", 2), block = (int) ggml_blck_size(run->type);
    const int is_ragged = strstr(run->mode, "ragged") != NULL;
    const int64_t step = !strcmp(name, "pq2_0") && !is_ragged ? 256 : block;
    const int64_t length = step * (int64_t) (is_ragged ? 1 + 2 * draw_below(&state, 5) : 1 + draw_below(&state, 1500 / step));
    const int64_t rows = (is_large ? 700 + draw_below(&state, 1500) : 1 + draw_below(&state, 70)) * (repack ? 8 : 1);
    const int64_t tokens = case_index == 17 ? 270 : token_counts[draw_below(&state, 11)];
    // ggml's repacked path cannot take an expert twice for one token.
    const int64_t expert_used_count = repack ? 1 : 1 + draw_below(&state, 4);
    const int64_t matrices[2] = {is_routed ? 1 + draw_below(&state, is_large ? 3 : 9) : repack || is_large ? 1 : 1 + draw_below(&state, 3),
                                 is_routed || repack || is_large ? 1 : 1 + draw_below(&state, 2)};
    int64_t ne[3] = {draw_below(&state, 2) ? expert_used_count : 1, tokens, 1};
    if (!is_routed) ne[0] = tokens, ne[1] = matrices[0] * (repack ? 1 : 1 + draw_below(&state, 2)), ne[2] = matrices[1] * (repack || is_large ? 1 : 1 + draw_below(&state, 2));

    const struct ggml_init_params params = {1 << 20, NULL, true};
    struct ggml_context *model = ggml_init(params), *ctx = ggml_init(params);
    const enum ggml_type input_type = !is_quantized || !strcmp(name, "pq2_0") ? GGML_TYPE_F32 : uses_q8_k ? GGML_TYPE_Q8_K : GGML_TYPE_Q8_0;
    // Views are slices of wider tensors, with two dimensions of the input swapped.
    struct ggml_tensor *stored = ggml_new_tensor_4d(model, run->type, length + is_view * 256, rows + is_view, matrices[0], matrices[1]);
    struct ggml_tensor *values = ggml_new_tensor_4d(ctx, input_type, length + is_view * 256, ne[is_view], ne[!is_view], ne[2]);
    struct ggml_tensor *all_ids = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, expert_used_count + 2, tokens), *weights = stored, *input = values;
    if (is_view) {
        weights = ggml_view_4d(ctx, stored, length, rows, matrices[0], matrices[1], stored->nb[1], stored->nb[2], stored->nb[3], stored->nb[1]);
        input = ggml_permute(ctx, ggml_view_4d(ctx, values, length, ne[1], ne[0], ne[2], values->nb[1], values->nb[2], values->nb[3], 0), 0, 2, 1, 3);
    }
    struct ggml_tensor *out = is_routed ? ggml_mul_mat_id(ctx, weights, input, ggml_view_2d(ctx, all_ids, expert_used_count, tokens, all_ids->nb[1], 4))
                                        : ggml_mul_mat(ctx, weights, input);
    if (strstr(run->mode, "precise")) out->op_params[3] = GGML_PREC_F32;

    ggml_backend_buffer_type_t buffer_type = ggml_backend_get_default_buffer_type(backend);
    if (repack) buffer_type = ((ggml_backend_dev_get_extra_bufts_t) get_cpu_function("ggml_backend_dev_get_extra_bufts"))(ggml_backend_get_device(backend))[0];
    ggml_backend_buffer_t model_buffer = ggml_backend_alloc_ctx_tensors_from_buft(model, buffer_type);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(ctx, backend);
    ggml_backend_buffer_clear(buffer, 0xff);
    fill_weights(&state, stored, case_index % 4 == 3);
    fill_input(&state, values);
    for (int64_t i = 0; i < ggml_nelements(all_ids); i++)
        ((int32_t *) all_ids->data)[i] = strstr(run->mode, "skips") && draw_below(&state, 4) == 0 ? -1 : (int32_t) draw_below(&state, matrices[0]);

    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, out);
    ((ggml_backend_set_n_threads_t) get_cpu_function("ggml_backend_set_n_threads"))(backend, thread_counts[draw_below(&state, is_light ? 2 : 8)]);
    GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    uint64_t hash = 0;
    for (int64_t i = 0; i < ggml_nelements(out); i++) {
        const float result = ((float *) out->data)[i];
        GGML_ASSERT(result == result);
        hash ^= ((uint32_t *) out->data)[i];
        hash = draw_u64(&hash);
    }
    ggml_backend_buffer_free(buffer), ggml_backend_buffer_free(model_buffer), ggml_free(ctx), ggml_free(model);
    return hash;
}

// Queries the device as llama.cpp's loader does.
static bool would_repack(enum ggml_type type) {
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    struct ggml_context *ctx = ggml_init((struct ggml_init_params) {1 << 20, NULL, true});
    struct ggml_tensor *weights = ggml_new_tensor_2d(ctx, type, 256, 64);
    weights->buffer = ggml_backend_buft_alloc_buffer(((ggml_backend_dev_get_extra_bufts_t) get_cpu_function("ggml_backend_dev_get_extra_bufts"))(device)[0], 0);
    return ggml_backend_dev_supports_op(device, ggml_mul_mat(ctx, weights, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 256, 512)));
}

static void *run_all_cases(void *argument) {
    Run *run = argument;
    ggml_backend_t backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    for (int case_index = 0; case_index < CASES; case_index++) run->hashes[case_index] = run_case(run, backend, case_index);
    ggml_backend_free(backend);
    return NULL;
}

int main(int argc, char **argv) {
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(getenv("BACKENDS") ? getenv("BACKENDS") : HOST_DIRECTORY);
    // The smallest stack that a host's thread may have.
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 128 << 10);
    for (int argument = 2; argument < argc; argument++) {
        Run runs[2] = {{argv[1], 0, {0}}};
        for (; !ggml_type_name(runs[0].type) || strcmp(ggml_type_name(runs[0].type), argv[argument]); runs[0].type++)
            GGML_ASSERT(runs[0].type + 1 < GGML_TYPE_COUNT);
        if (!strcmp(argv[1], "ask")) {
            printf("%s %d\n", argv[argument], would_repack(runs[0].type));
            continue;
        }
        runs[1] = runs[0];
        const int contexts = strstr(argv[1], "twice") ? 2 : 1;
        pthread_t threads[2];
        for (int i = 0; i < contexts; i++) GGML_ASSERT(pthread_create(&threads[i], &small_stack, run_all_cases, &runs[i]) == 0);
        for (int i = 0; i < contexts; i++) pthread_join(threads[i], NULL);
        GGML_ASSERT(memcmp(runs[0].hashes, runs[contexts - 1].hashes, sizeof runs[0].hashes) == 0);
        for (int case_index = 0; case_index < CASES; case_index++) printf("%s %d %016llx\n", argv[argument], case_index, (unsigned long long) runs[0].hashes[case_index]);
    }
    return fflush(stdout);
}
