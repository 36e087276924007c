// Gives a pinned host the delta net forms of newer ones, by interposing its kernel. Link with -rdynamic.
// The sources and parameters of each form are listed in src/ggml/lower/delta_net.rs.
#pragma once

#include <dlfcn.h>
#include <ggml.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum { MAX_HEAD_DIM = 64, MAX_LEVELS = 4 };

typedef struct ggml_tensor *Tensor;

// While this is set, the delta net op has the name and the meaning of the tree op.
static bool is_tree_op;
// Simulates a host in which the forms have another meaning: it ignores rows, replay counts, raw gates and loads.
static bool ignores_extensions;
// The number of times that the host has computed a node named "tested".
static atomic_int host_compute_count;

const char *ggml_op_name(enum ggml_op op) {
    if (is_tree_op && op == GGML_OP_GATED_DELTA_NET) return "GATED_DELTA_NET_TREE";
    return ((const char *(*)(enum ggml_op)) dlsym(RTLD_NEXT, "ggml_op_name"))(op);
}

static float *get_row(Tensor tensor, int64_t head, int64_t token, int64_t sequence) {
    return (float *) ((char *) tensor->data + head % tensor->ne[1] * tensor->nb[1] + token * tensor->nb[2] + sequence * tensor->nb[3]);
}

static int32_t get_integer(Tensor tensor, int64_t index) { return ((int32_t *) tensor->data)[index]; }

// Advances one row of a state, which belongs to the output element whose value is `value`.
static void advance_row(float *row, int64_t length, const float *key, float value, float gate, float beta) {
    float prediction = 0;
    for (int64_t i = 0; i < length; i++) prediction += (row[i] *= expf(gate)) * key[i];
    for (int64_t i = 0; i < length; i++) row[i] += key[i] * (value - prediction) * beta;
}

static void compute_column(Tensor net, int64_t sequence, int64_t head, int64_t column) {
    Tensor *src = net->src;
    const int64_t head_dim = src[2]->ne[0], head_count = src[2]->ne[1], token_count = src[2]->ne[2], sequence_count = src[2]->ne[3];
    const int64_t state_length = head_dim * head_dim * head_count, offset = (head * head_dim + column) * head_dim;
    const int64_t state_row = src[6] && !src[9] && !ignores_extensions ? get_integer(src[6], sequence) : sequence;
    const size_t row_bytes = (size_t) head_dim * sizeof(float);
    float row[MAX_HEAD_DIM], levels[MAX_LEVELS][MAX_HEAD_DIM], *out = net->data;
    float *snapshot = out + ggml_nelements(src[2]) + sequence * state_length + offset;
    memcpy(row, (float *) src[5]->data + state_row * state_length + offset, row_bytes);
    for (int64_t token = 0; src[9] && !ignores_extensions && token < get_integer(src[9], sequence); token++) {
        advance_row(row, head_dim, get_row(src[6], head, token, sequence), get_row(src[7], head, token, sequence)[column],
            *get_row(src[8], head, token, sequence), *get_row(src[8], head, net->op_params[1] + token, sequence));
    }
    if (net->op_params[2]) memcpy(snapshot, row, row_bytes);
    const int64_t step_count = is_tree_op ? src[7]->ne[0] / 3 : token_count;
    for (int64_t step = 0; step < step_count; step++) {
        const int64_t token = is_tree_op ? get_integer(src[7], step) : step, slot = is_tree_op ? 0 : token_count - 1 - token;
        const int load_level = is_tree_op && !ignores_extensions ? get_integer(src[7], step_count + step) : -1;
        const int save_level = is_tree_op ? get_integer(src[7], 2 * step_count + step) : -1;
        if (token < 0) break;
        if (load_level >= 0) memcpy(row, levels[load_level], row_bytes);
        float gate = *get_row(src[3], head, token, sequence), beta = *get_row(src[4], head, token, sequence), sum = 0;
        if (net->op_params[3] && !ignores_extensions) {
            gate = log1pf(expf(gate + ((float *) src[7]->data)[head])) * ((float *) src[8]->data)[head];
            beta = 1 / (1 + expf(-beta));
        }
        advance_row(row, head_dim, get_row(src[1], head, token, sequence), get_row(src[2], head, token, sequence)[column], gate, beta);
        for (int64_t i = 0; i < head_dim; i++) sum += row[i] * get_row(src[0], head, token, sequence)[i];
        out[((sequence * token_count + token) * head_count + head) * head_dim + column] = sum / sqrtf((float) head_dim);
        if (save_level >= 0) memcpy(levels[save_level], row, row_bytes);
        if (!net->op_params[2] && slot < net->op_params[0]) memcpy(snapshot + slot * sequence_count * state_length, row, row_bytes);
    }
}

// `params` points to ggml's ggml_compute_params, whose first field is the thread's index.
void ggml_compute_forward_gated_delta_net(const int *params, Tensor net) {
    if (*params != 0) return;
    const int64_t *ne = net->src[2]->ne;
    GGML_ASSERT(ne[0] <= MAX_HEAD_DIM && net->src[3]->ne[0] == 1);
    host_compute_count += !strcmp(net->name, "tested");
    for (int64_t i = 0; i < ne[3] * ne[1] * ne[0]; i++) compute_column(net, i / ne[0] / ne[1], i / ne[0] % ne[1], i % ne[0]);
}
