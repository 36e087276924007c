// Computes ops on one thread, each between two calls of `trace_mark`, for an emulator to trace.
//
//   traced_ops LIBRARY CASE...
//
// LIBRARY is a variant of ggml's CPU library. A case is KIND:TYPE:TOKENS, with these kinds:
//   matmul repacked   of weights of that type; the second asks for the host's repacking, as llama.cpp does
//   attention         on a cache of that type
//   dense delta       the other ops of four Bonsai layers, and of a Bonsai 2 layer with a delta net
//   router            the ops that choose experts
// For each it prints the multiply-adds, or 0.
#include "random.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 256, WIDTH = 2048, HEAD = 128, HEADS = 4, CELLS = 512, EXPERTS = 256 };

typedef struct ggml_tensor *Tensor;

static struct ggml_context *stored, *ctx;
static struct ggml_cgraph *graph;
static int64_t token_count;

__attribute__((noinline)) void trace_mark(void) { __asm__ volatile(""); }

static Tensor create_floats(int64_t a, int64_t b) { return ggml_new_tensor_2d(stored, GGML_TYPE_F32, a, b); }
static Tensor create_positions(void) { return ggml_new_tensor_1d(stored, GGML_TYPE_I32, token_count); }
static Tensor create_heads(int64_t count) { return ggml_new_tensor_3d(stored, GGML_TYPE_F32, HEAD, count, token_count); }
static Tensor norm(Tensor x) { return ggml_mul(ctx, ggml_rms_norm(ctx, x, 1e-6f), create_floats(x->ne[0], 1)); }
static void add_output(Tensor result) { ggml_build_forward_expand(graph, result); }

static void add_attention(enum ggml_type type) {
    Tensor caches[2];
    for (int i = 0; i < 2; i++) caches[i] = ggml_permute(ctx, ggml_new_tensor_3d(stored, type, HEAD, HEADS / 2, CELLS), 0, 2, 1, 3);
    Tensor mask = ggml_set_name(ggml_new_tensor_2d(stored, GGML_TYPE_F16, CELLS, token_count), "zeros");
    add_output(ggml_flash_attn_ext(ctx, ggml_permute(ctx, create_heads(HEADS), 0, 2, 1, 3), caches[0], caches[1], mask, 0.1f, 0, 0));
}

static void add_dense_layer(Tensor positions) {
    Tensor cache = ggml_new_tensor_2d(stored, GGML_TYPE_F16, WIDTH / 2, token_count);
    add_output(ggml_rope(ctx, norm(create_heads(16)), positions, HEAD, GGML_ROPE_TYPE_NEOX));
    Tensor keys = ggml_rope(ctx, norm(create_heads(8)), positions, HEAD, GGML_ROPE_TYPE_NEOX);
    add_output(ggml_set_rows(ctx, cache, ggml_reshape_2d(ctx, keys, WIDTH / 2, token_count), positions));
    add_output(ggml_swiglu_split(ctx, create_floats(3 * WIDTH, token_count), create_floats(3 * WIDTH, token_count)));
    for (int i = 0; i < 2; i++) add_output(norm(ggml_add(ctx, create_floats(WIDTH, token_count), create_floats(WIDTH, token_count))));
}

static void add_delta_layer(void) {
    Tensor along_time = ggml_concat(ctx, create_floats(3, 3 * HEADS * HEAD), ggml_transpose(ctx, create_floats(3 * HEADS * HEAD, token_count)), 0);
    add_output(ggml_silu(ctx, ggml_ssm_conv(ctx, along_time, create_floats(4, 3 * HEADS * HEAD))));
    Tensor gates = ggml_new_tensor_3d(stored, GGML_TYPE_F32, 1, HEADS, token_count), state = ggml_new_tensor_3d(stored, GGML_TYPE_F32, HEAD, HEAD, HEADS);
    add_output(ggml_gated_delta_net(ctx, ggml_l2_norm(ctx, create_heads(HEADS), 1e-6f), ggml_l2_norm(ctx, create_heads(HEADS), 1e-6f), create_heads(HEADS), gates, gates, state, 1));
    Tensor rotated = ggml_mul_mat(ctx, create_floats(WIDTH / 2, WIDTH / 2), norm(create_floats(WIDTH / 2, token_count)));
    ggml_mul_mat_set_hint(rotated, GGML_HINT_SRC0_IS_HADAMARD), add_output(rotated);
}

static void fill_tensor(Tensor tensor) {
    static uint64_t state;
    const size_t size = ggml_type_size(tensor->type), count = ggml_nbytes(tensor) / size, random_count = count < 1021 ? count : 1021;
    uint8_t *bytes = calloc(count, size);
    for (size_t i = 0; i < random_count && tensor->type == GGML_TYPE_I32; i++) ((int32_t *) bytes)[i] = (int32_t) i;
    for (size_t i = 0; i < random_count && tensor->type == GGML_TYPE_F32; i++) ((float *) bytes)[i] = draw_float(&state);
    if (tensor->type != GGML_TYPE_I32 && tensor->type != GGML_TYPE_F32 && strcmp(tensor->name, "zeros"))
        fill_random_blocks(&state, bytes, random_count, size, strstr(ggml_type_name(tensor->type), "tq") ? size - 2 : 0, 0);
    // Every instruction here is traced too, so the rest are copies.
    for (size_t index = random_count; index < count; index += random_count) memcpy(bytes + index * size, bytes, (count - index < random_count ? count - index : random_count) * size);
    ggml_backend_tensor_set(tensor, bytes, 0, count * size), free(bytes);
}

int main(int argc, char **argv) {
    ggml_backend_reg_t cpu = ggml_backend_load(argv[1]);
    GGML_ASSERT(cpu);
    ggml_backend_t backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ((ggml_backend_set_n_threads_t) ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads"))(backend, 1);
    const ggml_backend_dev_get_extra_bufts_t extra = (ggml_backend_dev_get_extra_bufts_t) ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts");
    for (int argument = 2; argument < argc; argument++) {
        const char *kind = strtok(argv[argument], ":"), *name = strtok(NULL, ":");
        enum ggml_type type = 0;
        while (!ggml_type_name(type) || strcmp(ggml_type_name(type), name)) GGML_ASSERT(++type < GGML_TYPE_COUNT);
        const struct ggml_init_params params = {1 << 20, NULL, true};
        struct ggml_context *model = ggml_init(params);
        stored = ggml_init(params), ctx = ggml_init(params), graph = ggml_new_graph(ctx), token_count = atoi(strtok(NULL, ":"));
        ggml_backend_buffer_type_t plain = ggml_backend_get_default_buffer_type(backend);
        int64_t multiply_add_count = 0;
        if (!strcmp(kind, "attention")) add_attention(type), multiply_add_count = 2 * HEADS * HEAD * CELLS * token_count;
        else if (!strcmp(kind, "dense")) for (Tensor positions = create_positions(); ggml_graph_n_nodes(graph) < 60;) add_dense_layer(positions);
        else if (!strcmp(kind, "delta")) add_delta_layer();
        else if (!strcmp(kind, "router")) add_output(ggml_argsort_top_k(ctx, ggml_soft_max(ctx, ggml_mul_mat(ctx, create_floats(WIDTH, EXPERTS), create_floats(WIDTH, token_count))), 8));
        else add_output(ggml_mul_mat(ctx, ggml_new_tensor_2d(model, type, WIDTH, ROWS), create_floats(WIDTH, token_count))), multiply_add_count = ROWS * WIDTH * token_count;
        ggml_backend_alloc_ctx_tensors_from_buft(model, strcmp(kind, "repacked") ? plain : extra(ggml_backend_get_device(backend))[0]);
        ggml_backend_alloc_ctx_tensors_from_buft(stored, plain), ggml_backend_alloc_ctx_tensors_from_buft(ctx, plain);
        if (ggml_get_first_tensor(model)) fill_tensor(ggml_get_first_tensor(model));
        for (Tensor tensor = ggml_get_first_tensor(stored); tensor; tensor = ggml_get_next_tensor(stored, tensor)) fill_tensor(tensor);
        // The first run validates and plans, and the second warms up the cached plan.
        for (int run = getenv("LD_PRELOAD") ? 2 : 0; run >= 0; run--) {
            if (run == 0) trace_mark();
            GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
        }
        trace_mark();
        printf("%lld\n", (long long) multiply_add_count);
    }
    return fflush(stdout);
}
