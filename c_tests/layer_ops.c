// Runs seeded random graphs of layer ops with ggml's graph allocator, and prints a hash of each result.
//
//   layer_ops whole|sliced|single
//
// An evaluation callback splits each graph at random nodes for "sliced", and after every node for "single", which prevents fusion.
#include "random.h"

#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>
#include <stdlib.h>

enum { GRAPH_COUNT = 60, LAYER_COUNT = 24, N_EMBD = 256, HEAD_DIM = 64, HEAD_COUNT = N_EMBD / HEAD_DIM, CELL_COUNT = 300,
    STATE_LENGTH = HEAD_DIM * HEAD_DIM * HEAD_COUNT, EXPERT_COUNT = 8 };

typedef struct ggml_tensor *Tensor;

static uint64_t random_state;
static struct ggml_context *leaf_ctx, *ctx;
static struct ggml_cgraph *graph;
static int64_t token_count, sequence_count;
// The index tensors. Their values are in 0..abs(limit), and distinct if `limit` is negative.
static struct { Tensor tensor; int limit; } index_tensors[8 * LAYER_COUNT];
static int index_tensor_count;

static Tensor create_floats(int64_t row_length, int64_t row_count) { return ggml_new_tensor_2d(leaf_ctx, GGML_TYPE_F32, row_length,
    row_count); }

static Tensor create_indices(int64_t count, int limit) {
    index_tensors[index_tensor_count].limit = limit;
    return index_tensors[index_tensor_count++].tensor = ggml_new_tensor_1d(leaf_ctx, GGML_TYPE_I32, count);
}

static Tensor build_projection(Tensor x, int64_t rows) { return ggml_mul_mat(ctx,
    ggml_new_tensor_2d(leaf_ctx, GGML_TYPE_Q2_0, x->ne[0], rows), x); }
static Tensor split_heads(Tensor x) { return ggml_reshape_3d(ctx, x, HEAD_DIM, HEAD_COUNT, token_count * sequence_count); }
static Tensor merge_heads(Tensor x) { return ggml_reshape_2d(ctx, x, N_EMBD, token_count * sequence_count); }
static Tensor split_sequences(Tensor x, int64_t size) { return ggml_reshape_4d(ctx, x, size, HEAD_COUNT, token_count, sequence_count); }
static Tensor build_norm(Tensor x) { return ggml_mul(ctx, ggml_rms_norm(ctx, x, 1e-6f), create_floats(x->ne[0], 1)); }

static Tensor build_attention(Tensor x) {
    Tensor positions = create_indices(token_count * sequence_count, 999), rows = create_indices(token_count * sequence_count, -CELL_COUNT),
        caches[2];
    Tensor query = ggml_rope(ctx, build_norm(split_heads(build_projection(x, N_EMBD))), positions, HEAD_DIM,
        (int) draw_below(&random_state, 2) * 2);
    for (int i = 0; i < 2; i++) {
        caches[i] = ggml_new_tensor_2d(leaf_ctx, draw_below(&random_state, 2) ? GGML_TYPE_F16 : GGML_TYPE_Q8_0, N_EMBD, CELL_COUNT);
        ggml_build_forward_expand(graph, ggml_set_rows(ctx, caches[i], build_projection(x, N_EMBD), rows));
        caches[i] = ggml_permute(ctx, ggml_reshape_3d(ctx, caches[i], HEAD_DIM, HEAD_COUNT, CELL_COUNT), 0, 2, 1, 3);
    }
    return merge_heads(ggml_flash_attn_ext(ctx, ggml_permute(ctx, query, 0, 2, 1, 3), caches[0], caches[1], NULL, 0.1f, 0, 0));
}

static Tensor build_convolution(Tensor x) {
    Tensor conv_state = create_floats(3 * N_EMBD, sequence_count),
        transposed = ggml_transpose(ctx, ggml_reshape_3d(ctx, x, N_EMBD, token_count, sequence_count));
    Tensor combined = ggml_concat(ctx, ggml_reshape_3d(ctx,
        ggml_get_rows(ctx, conv_state, create_indices(sequence_count, (int) sequence_count)), 3, N_EMBD, sequence_count), transposed, 0);
    ggml_build_forward_expand(graph, ggml_cpy(ctx, ggml_view_3d(ctx, combined, 3, N_EMBD, sequence_count, combined->nb[1], combined->nb[2],
        (size_t) token_count * 4), conv_state));
    return merge_heads(ggml_silu(ctx, ggml_ssm_conv(ctx, combined, create_floats(4, N_EMBD))));
}

static Tensor build_delta_net(Tensor x, Tensor y) {
    const int64_t slot_count = 1 + (int64_t) draw_below(&random_state, 2), written_slot_count = slot_count < token_count ?
        slot_count : token_count;
    Tensor states = create_floats(STATE_LENGTH, sequence_count * slot_count),
        initial_states = ggml_get_rows(ctx, states, create_indices(sequence_count, (int) (sequence_count * slot_count)));
    ggml_build_forward_expand(graph, initial_states);
    Tensor key = ggml_l2_norm(ctx, split_sequences(x, HEAD_DIM), 1e-6f), value = split_sequences(y, HEAD_DIM);
    Tensor gate = ggml_scale(ctx, ggml_softplus(ctx, ggml_mul_mat(ctx, create_floats(N_EMBD, HEAD_COUNT), x)), -1);
    Tensor beta = ggml_sigmoid(ctx, ggml_mul_mat(ctx, create_floats(N_EMBD, HEAD_COUNT), y));
    Tensor combined = ggml_gated_delta_net(ctx, key, key, value, split_sequences(gate, 1), split_sequences(beta, 1),
        ggml_reshape_4d(ctx, initial_states, HEAD_DIM, HEAD_DIM, HEAD_COUNT, sequence_count), slot_count);
    const size_t slot_bytes = STATE_LENGTH * 4 * (size_t) sequence_count;
    Tensor snapshots = ggml_view_3d(ctx, combined, STATE_LENGTH, sequence_count, written_slot_count, STATE_LENGTH * 4, slot_bytes,
        ggml_nbytes(x));
    ggml_build_forward_expand(graph, ggml_cpy(ctx, snapshots,
        ggml_view_3d(ctx, states, STATE_LENGTH, sequence_count, written_slot_count, STATE_LENGTH * 4, slot_bytes, 0)));
    Tensor out = ggml_rms_norm(ctx, ggml_view_2d(ctx, combined, N_EMBD, token_count * sequence_count, N_EMBD * 4, 0), 1e-6f);
    // Sometimes another node reads the states, so they cannot be updated in place.
    return draw_below(&random_state, 4) ? out : ggml_add(ctx, out,
        ggml_view_1d(ctx, draw_below(&random_state, 2) ? initial_states : snapshots, N_EMBD, 0));
}

static Tensor build_moe(Tensor x) {
    const int64_t count = token_count * sequence_count;
    Tensor probabilities = ggml_soft_max(ctx, ggml_mul_mat(ctx, create_floats(N_EMBD, EXPERT_COUNT), x)),
        expert_ids = ggml_argsort_top_k(ctx, probabilities, 2), gate_and_up[2];
    for (int i = 0; i < 2; i++)
        gate_and_up[i] = ggml_mul_mat_id(ctx, ggml_new_tensor_3d(leaf_ctx, GGML_TYPE_Q2_0, N_EMBD, N_EMBD, EXPERT_COUNT),
            ggml_reshape_3d(ctx, x, N_EMBD, 1, count), expert_ids);
    Tensor combined = ggml_mul(ctx, ggml_swiglu_split(ctx, gate_and_up[0], gate_and_up[1]),
        ggml_get_rows(ctx, ggml_reshape_3d(ctx, probabilities, 1, EXPERT_COUNT, count), expert_ids));
    return ggml_add(ctx, ggml_view_2d(ctx, combined, N_EMBD, count, combined->nb[2], 0),
        ggml_view_2d(ctx, combined, N_EMBD, count, combined->nb[2], combined->nb[1]));
}

static Tensor build_random_layer(Tensor x, Tensor y) {
    switch (draw_below(&random_state, 11)) {
    case 0: return ggml_add(ctx, x, y);
    case 1: return merge_heads(build_norm(split_heads(x)));
    case 2: return ggml_swiglu(ctx, build_projection(build_norm(x), 2 * N_EMBD));
    case 3: return ggml_swiglu_split(ctx, build_projection(x, N_EMBD), build_projection(x, N_EMBD));
    case 4: x = ggml_mul_mat(ctx, create_floats(HEAD_DIM, HEAD_DIM), split_heads(x)),
        ggml_mul_mat_set_hint(x, GGML_HINT_SRC0_IS_HADAMARD); return merge_heads(x);
    // An op that Ternel does not implement.
    case 5: return ggml_tanh(ctx, x);
    case 6: return build_attention(x);
    case 7: return build_convolution(x);
    case 8: return build_delta_net(x, y);
    case 9: return build_moe(x);
    default: return merge_heads(ggml_cont(ctx, ggml_permute(ctx, split_heads(x), 0, 2, 1, 3)));
    }
}

static void fill_leaf_tensors(void) {
    for (Tensor tensor = ggml_get_first_tensor(leaf_ctx); tensor; tensor = ggml_get_next_tensor(leaf_ctx, tensor)) {
        memset(tensor->data, 0, ggml_nbytes(tensor));
        if (tensor->type == GGML_TYPE_Q2_0) fill_random_blocks(&random_state, tensor->data, ggml_nbytes(tensor) / 18, 18, 0, 0);
        for (int64_t i = 0; tensor->type == GGML_TYPE_F32 && i < ggml_nelements(tensor); i++) ((float *) tensor->data)[i] = draw_float(&random_state);
    }
    for (int i = 0; i < index_tensor_count; i++) {
        const size_t limit = (size_t) abs(index_tensors[i].limit), first = draw_below(&random_state, limit);
        for (size_t index = 0; index < (size_t) index_tensors[i].tensor->ne[0]; index++)
            ((int32_t *) index_tensors[i].tensor->data)[index] = (int32_t) (index_tensors[i].limit < 0 ?
                (first + 7 * index) % limit : draw_below(&random_state, 2) ? index % limit : draw_below(&random_state, limit));
    }
}

static bool should_split(Tensor node, bool ask, void *mode) {
    static uint64_t split_random_state;
    (void) node;
    return !ask || !strcmp(mode, "single") || draw_below(&split_random_state, 9) == 0;
}

int main(int argc, char **argv) {
    GGML_ASSERT(argc == 2);
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(HOST_DIRECTORY);
    ggml_backend_t backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    const ggml_backend_set_n_threads_t set_threads = (ggml_backend_set_n_threads_t) ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(ggml_backend_get_device(backend)), "ggml_backend_set_n_threads");
    for (int graph_index = 0; graph_index < GRAPH_COUNT; graph_index++) {
        random_state = (uint64_t) graph_index, index_tensor_count = 0, token_count = (int64_t[]) {1, 1, 2, 5, 48}[graph_index % 5],
            sequence_count = 1 + graph_index % 3;
        const struct ggml_init_params params = {4 << 20, NULL, true};
        leaf_ctx = ggml_init(params), ctx = ggml_init(params), graph = ggml_new_graph(ctx);
        Tensor results[LAYER_COUNT + 1] = {create_floats(N_EMBD, token_count * sequence_count)};
        for (size_t i = 1; i <= LAYER_COUNT; i++) {
            Tensor layer_output = build_random_layer(results[i - 1], results[i - 1 - draw_below(&random_state, i < 4 ? i : 4)]);
            results[i] = ggml_rms_norm(ctx, ggml_add(ctx, layer_output, results[i - 1]), 1e-6f);
            ggml_build_forward_expand(graph, results[i]);
        }
        ggml_set_output(results[LAYER_COUNT]);
        ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(leaf_ctx, backend);
        ggml_backend_sched_t scheduler = ggml_backend_sched_new(&backend, NULL, 1, GGML_DEFAULT_GRAPH_SIZE, false, false);
        if (strcmp(argv[1], "whole")) ggml_backend_sched_set_eval_callback(scheduler, should_split, argv[1]);
        fill_leaf_tensors(), set_threads(backend, strcmp(argv[1], "single") ? 2 + graph_index % 4 : 1);
        // Later runs use the cached plan and the states from the previous run.
        for (int run = 0; run < 3; run++) GGML_ASSERT(ggml_backend_sched_graph_compute(scheduler, graph) == GGML_STATUS_SUCCESS);
        uint64_t hash = 0;
        for (int64_t i = 0; i < ggml_nelements(results[LAYER_COUNT]); i++) {
            GGML_ASSERT(((float *) results[LAYER_COUNT]->data)[i] == ((float *) results[LAYER_COUNT]->data)[i]);
            hash ^= ((uint32_t *) results[LAYER_COUNT]->data)[i], hash = draw_u64(&hash);
        }
        printf("%d %016llx\n", graph_index, (unsigned long long) hash);
        ggml_backend_sched_free(scheduler), ggml_backend_buffer_free(buffer), ggml_free(ctx), ggml_free(leaf_ctx);
    }
    return fflush(stdout);
}
