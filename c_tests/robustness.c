// Calls ggml_graph_compute directly in unusual process states and on unusual graphs. It exits with 0 on success.
//
//   robustness traps|closed-pipe|full-pipe|fork|extra-source|invalid-expert|threads|changed-graph
#define _GNU_SOURCE
#include "../include/ternel.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fenv.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <malloc.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct ggml_tensor *Tensor;

static struct ggml_context *ctx;

// Every weight is +1 and every input 127, so each result is 127 times the length.
static Tensor create_matmul(int64_t row_length, int64_t row_count, int64_t token_count, Tensor ids) {
    Tensor weights = ggml_new_tensor_3d(ctx, GGML_TYPE_Q2_0, row_length, row_count, ids ? 3 : 1);
    for (size_t offset = 0; offset < ggml_nbytes(weights); offset++) ((uint8_t *) weights->data)[offset] = offset % 18 == 0 ? 0 : offset % 18 == 1 ? 0x3c : 0xaa;
    Tensor input = ggml_set_f32(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, row_length, token_count), 127);
    return ggml_set_f32(ids ? ggml_mul_mat_id(ctx, weights, input, ids) : ggml_mul_mat(ctx, weights, input), 7);
}

static struct ggml_cgraph *create_graph(Tensor out) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(ctx, 16, false);
    ggml_build_forward_expand(graph, out);
    return graph;
}

static enum ggml_status compute_graph(struct ggml_cgraph *graph, int threads) {
    struct ggml_cplan plan = ggml_graph_plan(graph, threads, NULL);
    plan.work_data = malloc(plan.work_size);
    const enum ggml_status status = ggml_graph_compute(graph, &plan);
    free(plan.work_data);
    return status;
}

static void *check_matmul(void *graph) {
    Tensor out = ggml_graph_node(graph, -1);
    GGML_ASSERT(compute_graph(graph, 1) == GGML_STATUS_SUCCESS && ggml_get_f32_1d(out, 0) == 127 * (float) out->src[0]->ne[0]);
    return NULL;
}

// The first graph of the process, on one thread, while another forks.
static void fork_during_first_graph(unsigned delay) {
    struct ggml_cgraph *graphs[2] = {create_graph(create_matmul(256, 8, 1, NULL)), create_graph(create_matmul(256, 8, 1, NULL))};
    // The host's own first plan is not safe across a fork.
    ggml_graph_plan(graphs[0], 1, NULL);
    pthread_t thread;
    pthread_create(&thread, NULL, check_matmul, graphs[0]);
    usleep(delay);
    if (fork() == 0) alarm(5), check_matmul(graphs[1]), _exit(0);
    int status;
    wait(&status), pthread_join(thread, NULL);
    exit(status != 0);
}

// Attention over masked cells that hold NaN, which the host never reads, and an exp that overflows in no lane of its own.
static void check_traps(void) {
    Tensor cache = ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 64, 265), mask = ggml_set_f32(ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 265, 2), -INFINITY);
    memset(cache->data, 0x7d, ggml_nbytes(cache)), memset(cache->data, 0, cache->nb[1]);
    ggml_set_f32_nd(mask, 0, 0, 0, 0, 0);
    Tensor attention = ggml_flash_attn_ext(ctx, ggml_set_f32(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 64, 2), 1), cache, cache, mask, 1, 0, 0);
    Tensor ones = ggml_set_f32(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 5), 1);
    const int traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW;
    feenableexcept(traps);
    check_matmul(create_graph(create_matmul(256, 9, 3, NULL)));
    for (int run = 0; run < 2; run++) GGML_ASSERT(compute_graph(create_graph(attention), 2) == 0 && compute_graph(create_graph(ggml_div(ctx, ones, ones)), 2) == 0);
    GGML_ASSERT(fegetexcept() == traps);
}

int main(int argc, char **argv) {
    GGML_ASSERT(argc >= 2);
    const char *case_name = argv[1];
    alarm(60), ggml_cpu_init();
    ctx = ggml_init((struct ggml_init_params) {64 << 20, NULL, false});
    if (!strcmp(case_name, "traps")) {
        check_traps();
    } else if (strstr(case_name, "-pipe")) {
        int ends[2];
        GGML_ASSERT(pipe2(ends, O_NONBLOCK) == 0 && signal(SIGPIPE, SIG_DFL) != SIG_ERR);
        while (write(ends[1], "x", 1) == 1) {}
        if (!strcmp(case_name, "closed-pipe")) close(ends[0]);
        fcntl(ends[1], F_SETFL, 0), dup2(ends[1], STDERR_FILENO);
        check_matmul(create_graph(create_matmul(256, 8, 1, NULL)));
        ternel_totals (*get_totals)(void) = (ternel_totals (*)(void)) dlsym(RTLD_DEFAULT, "ternel_activity");
        printf("%d\n", get_totals ? (int) get_totals().matmuls : -1);
    } else if (!strcmp(case_name, "fork")) {
        fork_during_first_graph((unsigned) atoi(argv[2]));
    } else if (!strcmp(case_name, "extra-source")) {
        Tensor out = create_matmul(256, 8, 1, NULL);
        out->src[4] = ggml_new_f32(ctx, 2);
        check_matmul(create_graph(out));
    } else if (!strcmp(case_name, "invalid-expert")) {
        Tensor ids = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 2), out = create_matmul(64, 5, 1, ids);
        for (int i = 0; i < 4; i++) {
            // The first id alone would have its results zeroed.
            memcpy(ids->data, (int32_t[]) {-1, (int32_t[]) {2, 3, -2, 0}[i]}, 8), ggml_set_f32(out, 7);
            const bool is_legal = i == 0 || i == 3;
            GGML_ASSERT(compute_graph(create_graph(out), 2) == (is_legal ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED));
            GGML_ASSERT(ggml_get_f32_1d(out, 0) == (is_legal ? 0 : 7) && ggml_get_f32_1d(out, 9) == (is_legal ? 64 * 127 : 7));
        }
    } else if (!strcmp(case_name, "threads")) {
        Tensor out = create_matmul(2048, 6144, 512, NULL);
        const struct mallinfo2 before = mallinfo2();
        GGML_ASSERT(compute_graph(create_graph(out), 256) == GGML_STATUS_SUCCESS && ggml_get_f32_1d(out, 6144 * 512 - 1) == 2048 * 127);
        // The table kernel needs the most for these chunks, about 280 KiB a thread.
        GGML_ASSERT(mallinfo2().hblkhd + mallinfo2().uordblks < before.hblkhd + before.uordblks + 256 * (384 << 10));
    } else {
        // The same graph offset the same addresses, with a parameter and then a source's data changed.
        Tensor input = ggml_set_f32(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 9), 3), out = ggml_scale(ctx, input, 2);
        struct ggml_cgraph *graph = create_graph(out);
        GGML_ASSERT(!strcmp(case_name, "changed-graph") && compute_graph(graph, 1) == 0 && ggml_get_f32_1d(out, 8) == 6);
        memcpy(out->op_params, &(float) {5}, 4);
        GGML_ASSERT(compute_graph(graph, 1) == 0 && ggml_get_f32_1d(out, 8) == 15);
        input->data = ggml_set_f32(ggml_dup_tensor(ctx, input), 4)->data;
        GGML_ASSERT(compute_graph(graph, 1) == 0 && ggml_get_f32_1d(out, 8) == 20);
    }
}
