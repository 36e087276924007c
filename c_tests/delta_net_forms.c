// Computes each form of the delta net, followed by the node that stores its snapshots in a cache.
//
//   delta_net_forms compare   requires the bits of decoding one token at a time, and prints how each case ran
//   delta_net_forms altered   prints how each case ran in a host that gives the forms another meaning
//   delta_net_forms invalid   requires a failure status for each kind of index that is out of range
#define _GNU_SOURCE
#include "delta_net_host.h"
#include "random.h"

#include <ggml-backend.h>
#include <stdio.h>
#include <stdlib.h>

enum { HEAD_DIM = 64, HEAD_COUNT = 4, TOKEN_LENGTH = HEAD_DIM * HEAD_COUNT, STATE_LENGTH = HEAD_DIM * TOKEN_LENGTH,
    CACHE_ROW_COUNT = 8, PENDING_CAPACITY = 3, TREE_SIZE = 5 };
enum { GATHERED = 1, STATE_ROWS = 2, SET_ROWS = 4, RAW_GATES = 8, REPLAY = 16, COMMITS_REPLAY = 32, TREE = 64, READ_LATER = 128 };

typedef struct { const char *name; int flags, slot_count, sequence_count; } Form;
typedef struct { Tensor queries, keys, values, gates, betas, dt_bias, a; } Tokens;
// Replaces element `index` of an integer operand: a source of the net, or the indices of SET_ROWS if `source` is 0.
typedef struct { int source, index, value; } Corruption;

static const Form FORMS[] = {
    {"plain", 0, 1, 2},
    {"plain, read later", READ_LATER, 1, 2},
    {"snapshots", 0, 3, 1},
    {"replay", REPLAY, 1, 2},
    {"committed replay", REPLAY | COMMITS_REPLAY, 1, 2},
    {"gathered raw gates", GATHERED | RAW_GATES, 3, 2},
    {"rows", STATE_ROWS | SET_ROWS, 1, 1},
    {"rows with raw gates", STATE_ROWS | SET_ROWS | RAW_GATES, 3, 1},
    {"rows of two sequences", STATE_ROWS | SET_ROWS, 3, 2},
    {"tree", TREE | STATE_ROWS, 1, 1},
};
static const int32_t TREE_PARENTS[TREE_SIZE] = {-1, 0, 0, 1, 2};
// The tokens, load levels and save levels of a depth-first walk, which ends at the last token.
static const int32_t TREE_WALK[3 * TREE_SIZE] = {0, 1, 3, 2, 4, -1, -1, -1, 0, -1, 0, -1, -1, -1, -1};

static uint64_t random_state;
static struct ggml_context *ctx;
static ggml_backend_t backend;

static Tensor create_floats(int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3, float center, float radius) {
    Tensor tensor = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, ne0, ne1, ne2, ne3);
    for (int64_t i = 0; i < ggml_nelements(tensor); i++) ((float *) tensor->data)[i] = center + radius * draw_float(&random_state);
    return tensor;
}

static Tensor create_integers(const int32_t *values, int64_t count) {
    Tensor tensor = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, count);
    memcpy(tensor->data, values, ggml_nbytes(tensor));
    return tensor;
}

static Tokens create_tokens(int64_t count, int64_t sequence_count) {
    Tokens tokens = {0};
    tokens.queries = create_floats(HEAD_DIM, HEAD_COUNT / 2, count, sequence_count, 0, 1);
    tokens.keys = create_floats(HEAD_DIM, HEAD_COUNT / 2, count, sequence_count, 0, 0.2f);
    tokens.values = create_floats(HEAD_DIM, HEAD_COUNT, count, sequence_count, 0, 1);
    tokens.gates = create_floats(1, HEAD_COUNT, count, sequence_count, -0.4f, 0.3f);
    tokens.betas = create_floats(1, HEAD_COUNT, count, sequence_count, 0.5f, 0.4f);
    return tokens;
}

// Computes `nodes`, which end with NULL.
static enum ggml_status compute_nodes(const Tensor *nodes) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(ctx, 64, false);
    for (; *nodes; nodes++) ggml_build_forward_expand(graph, *nodes);
    return ggml_backend_graph_compute(backend, graph);
}

// A node that reuses the first bytes of `tensor`, as ggml's allocator does when a tensor is dead.
static Tensor build_overwrite(Tensor tensor) {
    Tensor node = ggml_scale(ctx, create_floats(1, 1, 1, 1, 0, 1), 2);
    node->data = tensor->data;
    return node;
}

static Tensor view_token(Tensor tensor, int64_t token, int64_t sequence) {
    return ggml_view_2d(ctx, tensor, tensor->ne[0], tensor->ne[1], tensor->nb[1], token * tensor->nb[2] + sequence * tensor->nb[3]);
}

// Decodes one token with the plain form. Returns its output, which is followed by the new state.
static float *decode_token(Tokens tokens, int64_t token, int64_t sequence, const float *state) {
    Tensor initial = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, HEAD_DIM, HEAD_DIM, HEAD_COUNT);
    memcpy(initial->data, state, ggml_nbytes(initial));
    Tensor gate = view_token(tokens.gates, token, sequence), beta = view_token(tokens.betas, token, sequence);
    if (tokens.dt_bias) {
        gate = ggml_softplus(ctx, ggml_add(ctx, gate, ggml_reshape_2d(ctx, tokens.dt_bias, 1, HEAD_COUNT)));
        gate = ggml_mul(ctx, gate, ggml_reshape_2d(ctx, tokens.a, 1, HEAD_COUNT)), beta = ggml_sigmoid(ctx, beta);
    }
    Tensor net = ggml_gated_delta_net(ctx, view_token(tokens.queries, token, sequence), view_token(tokens.keys, token, sequence),
        view_token(tokens.values, token, sequence), gate, beta, initial, 1);
    GGML_ASSERT(compute_nodes((Tensor[]) {net, NULL}) == GGML_STATUS_SUCCESS);
    return net->data;
}

// Returns whether the graph succeeded. Sequence `i` stores slot `j` in the cache's row `1 + i + 2 * j`.
static bool run_case(Form form, int token_count, int variant, const Corruption *corruption) {
    const int flags = form.flags, sequence_count = form.sequence_count;
    const int written_count = form.slot_count < token_count ? form.slot_count : token_count;
    // Variant 0 continues from slot 0, and the others from a row that another sequence or slot overwrites.
    const int32_t *state_rows = flags & (GATHERED | STATE_ROWS) && variant ? (int32_t[]) {1 + variant, 1} : (int32_t[]) {1, 2};
    const int32_t replay_counts[] = {variant, PENDING_CAPACITY - variant};
    const size_t state_bytes = STATE_LENGTH * sizeof(float);
    ctx = ggml_init((struct ggml_init_params) {16 << 20, NULL, false});
    Tokens tokens = create_tokens(token_count, sequence_count), pending = create_tokens(PENDING_CAPACITY, sequence_count);
    Tensor cache = create_floats(STATE_LENGTH, CACHE_ROW_COUNT, 1, 1, 0, 0.5f), expected_cache = ggml_dup_tensor(ctx, cache);
    Tensor rows = create_integers(state_rows, sequence_count), expected_out = ggml_dup_tensor(ctx, tokens.values);
    memcpy(expected_cache->data, cache->data, ggml_nbytes(cache));
    if (flags & RAW_GATES) {
        tokens.dt_bias = create_floats(HEAD_COUNT, 1, 1, 1, 0, 1), tokens.a = create_floats(HEAD_COUNT, 1, 1, 1, -0.5f, 0.3f);
    }
    for (int sequence = 0; sequence < sequence_count; sequence++) {
        const float *initial = get_row(cache, state_rows[sequence], 0, 0), *states[TREE_SIZE];
        for (int token = 0; flags & REPLAY && token < replay_counts[sequence]; token++) {
            initial = decode_token(pending, token, sequence, initial) + TOKEN_LENGTH;
        }
        for (int token = 0; token < token_count; token++) {
            const int parent = flags & TREE ? TREE_PARENTS[token] : token - 1;
            const float *result = decode_token(tokens, token, sequence, parent < 0 ? initial : states[parent]);
            memcpy(get_row(expected_out, 0, token, sequence), result, TOKEN_LENGTH * sizeof(float));
            states[token] = result + TOKEN_LENGTH;
        }
        for (int slot = 0; slot < written_count; slot++) {
            const float *state = flags & COMMITS_REPLAY ? initial : states[token_count - 1 - slot];
            memcpy(get_row(expected_cache, 1 + sequence + 2 * slot, 0, 0), state, state_bytes);
        }
    }

    Tensor states = flags & GATHERED ? ggml_get_rows(ctx, cache, rows)
                                     : ggml_view_2d(ctx, cache, STATE_LENGTH, sequence_count, state_bytes, state_bytes);
    Tensor net = ggml_gated_delta_net(ctx, tokens.queries, tokens.keys, tokens.values, tokens.gates, tokens.betas,
        ggml_reshape_4d(ctx, states, HEAD_DIM, HEAD_DIM, HEAD_COUNT, sequence_count), form.slot_count);
    ggml_set_name(net, "tested");
    if (flags & STATE_ROWS) net->src[5] = cache, net->src[6] = rows;
    if (flags & RAW_GATES) net->src[7] = tokens.dt_bias, net->src[8] = tokens.a, net->op_params[3] = 1;
    if (flags & TREE) net->src[7] = create_integers(TREE_WALK, 3 * TREE_SIZE);
    if (flags & REPLAY) {
        net->src[6] = pending.keys, net->src[7] = pending.values, net->src[8] = ggml_concat(ctx, pending.gates, pending.betas, 2);
        net->src[9] = create_integers(replay_counts, sequence_count);
        net->op_params[1] = PENDING_CAPACITY, net->op_params[2] = !!(flags & COMMITS_REPLAY);
    }
    Tensor snapshots = ggml_view_2d(ctx, net, STATE_LENGTH, sequence_count * written_count, state_bytes, ggml_nbytes(tokens.values));
    Tensor snapshot_rows = ggml_new_tensor_1d(ctx, GGML_TYPE_I64, snapshots->ne[1]);
    for (int i = 0; i < snapshots->ne[1]; i++) ((int64_t *) snapshot_rows->data)[i] = 1 + i % sequence_count + i / sequence_count * 2;
    Tensor store = flags & SET_ROWS ? ggml_set_rows(ctx, cache, snapshots, snapshot_rows) : ggml_cpy(ctx, snapshots,
        ggml_view_3d(ctx, cache, STATE_LENGTH, sequence_count, written_count, state_bytes, 2 * state_bytes, state_bytes));
    Tensor out = ggml_cont(ctx, ggml_view_1d(ctx, net, ggml_nelements(tokens.values), 0));
    if (corruption && corruption->source) ((int32_t *) net->src[corruption->source]->data)[corruption->index] = corruption->value;
    if (corruption && !corruption->source) ((int64_t *) snapshot_rows->data)[corruption->index] = corruption->value;

    // These elements keep their NaN if Ternel skips the copy.
    float *snapshot_probe = (float *) snapshots->data + 1, *gathered_probe = flags & GATHERED ? (float *) states->data + 1 : NULL;
    *snapshot_probe = NAN;
    if (gathered_probe) *gathered_probe = NAN;
    Tensor reader = flags & READ_LATER ? ggml_cont(ctx, snapshots) : out;
    host_compute_count = 0, is_tree_op = flags & TREE;
    const bool has_succeeded = GGML_STATUS_SUCCESS ==
        compute_nodes((Tensor[]) {store, out, reader, build_overwrite(net), gathered_probe ? build_overwrite(states) : NULL, NULL});
    is_tree_op = false;
    if (!corruption) {
        printf("%s: %s, %s\n", form.name, host_compute_count ? "host" : "Ternel", isnan(*snapshot_probe) ? "direct" : "copied");
        GGML_ASSERT(ignores_extensions || !memcmp(out->data, expected_out->data, ggml_nbytes(out)));
        GGML_ASSERT(ignores_extensions || !memcmp(cache->data, expected_cache->data, ggml_nbytes(cache)));
        GGML_ASSERT(ignores_extensions || !gathered_probe || isnan(*gathered_probe) == (variant == 0));
    }
    ggml_free(ctx);
    return has_succeeded;
}

// The convolution of a host that replays tokens: its history is channels-last, and FILL clears it for a new sequence.
static void compare_convolution(int token_count) {
    ctx = ggml_init((struct ggml_init_params) {1 << 20, NULL, false});
    Tensor history = create_floats(TOKEN_LENGTH, 3, 2, 1, 0, 1), tokens = create_floats(TOKEN_LENGTH, token_count, 2, 1, 0, 1);
    Tensor weights = create_floats(4, TOKEN_LENGTH, 1, 1, 0, 1), inputs[2], outputs[2];
    *(float *) history->data = NAN;
    Tensor cleared = ggml_fill_inplace(ctx, ggml_view_1d(ctx, history, 3 * TOKEN_LENGTH, 0), 0);
    for (int i = 0; i < 2; i++) {
        inputs[i] = ggml_cont(ctx, ggml_transpose(ctx, ggml_concat(ctx, history, tokens, 1)));
        outputs[i] = ggml_ssm_conv(ctx, inputs[i], weights);
    }
    GGML_ASSERT(compute_nodes((Tensor[]) {cleared, outputs[0], outputs[1], build_overwrite(inputs[1]), NULL}) == GGML_STATUS_SUCCESS);
    GGML_ASSERT(*(float *) history->data == 0 && !memcmp(outputs[0]->data, outputs[1]->data, ggml_nbytes(outputs[0])));
    // Only the dead input may skip the transposition.
    GGML_ASSERT(memcmp(get_row(inputs[0], 0, 1, 0), get_row(inputs[1], 0, 1, 0), inputs[0]->nb[2]));
    ggml_free(ctx);
}

int main(int argc, char **argv) {
    GGML_ASSERT(argc == 2);
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(HOST_DIRECTORY);
    backend = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    if (!strcmp(argv[1], "invalid")) {
        const Form replay = {"", REPLAY, 1, 2}, rows = {"", STATE_ROWS | SET_ROWS, 1, 1}, tree = {"", TREE | STATE_ROWS, 1, 1};
        const struct { Form form; Corruption corruption; } cases[] = {
            {rows, {6, 0, CACHE_ROW_COUNT}}, {rows, {0, 0, -1}}, {replay, {9, 1, PENDING_CAPACITY + 1}},
            {tree, {7, 1, TREE_SIZE}}, {tree, {7, 2 * TREE_SIZE, 99}}, {tree, {7, TREE_SIZE + 1, 2}},
        };
        for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) GGML_ASSERT(!run_case(cases[i].form, TREE_SIZE, 0, &cases[i].corruption));
        return 0;
    }
    ignores_extensions = !strcmp(argv[1], "altered");
    for (size_t i = 0; i < sizeof FORMS / sizeof *FORMS; i++) {
        for (int token_count = FORMS[i].flags & TREE ? TREE_SIZE : 1; token_count <= TREE_SIZE; token_count++) {
            for (int variant = 0; variant < 3; variant++) GGML_ASSERT(run_case(FORMS[i], token_count, variant, NULL));
        }
    }
    for (int token_count = 1; token_count < 20; token_count += 6) compare_convolution(token_count);
    return fflush(stdout);
}
