// Small graphs at the edges of what Ternel supports. Each case prints its result, or asserts it.
//
//   graph_cases CASE [ARGUMENT]
//
//   overlap          copies and sums whose output overlaps a source or itself; prints the buffers
//   first-data       computes ops first on degenerate data, and then on ordinary data
//   yarn MODIFIED    prints a hash of RoPE at position 20000; with MODIFIED=1 the host does not round YaRN's ramp
//   forms            computes each op with each combination of its optional parameters; prints the count
//   large-copy       asserts that the first run of a 64 MiB copy needs little extra memory
//   splits COUNT     prints the allocations for one round of COUNT graphs, after two rounds
//   blas             prints which matmuls a BLAS device that supports everything would receive
//   budget           computes a graph under each of a range of heap limits; prints the count of limits
#define _GNU_SOURCE
#include "random.h"

#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <malloc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct ggml_tensor *Tensor;

static struct ggml_context *ctx;
static uint64_t random_state;

// The process's allocator: glibc's, with a count and a limit on the live bytes. Every case runs on one thread.
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), *__libc_memalign(size_t, size_t), __libc_free(void *);
static int64_t allocation_count, live_bytes, max_live_bytes = INT64_MAX;

static bool is_within_budget(size_t bytes) { return live_bytes + (int64_t) bytes <= max_live_bytes; }
static void *record_allocation(void *block) { return allocation_count++, live_bytes += (int64_t) malloc_usable_size(block), block; }
void *malloc(size_t bytes) { return is_within_budget(bytes) ? record_allocation(__libc_malloc(bytes)) : NULL; }
void *calloc(size_t count, size_t size) { return is_within_budget(count * size) ? record_allocation(__libc_calloc(count, size)) : NULL; }
void free(void *block) { live_bytes -= (int64_t) malloc_usable_size(block), __libc_free(block); }

void *realloc(void *block, size_t bytes) {
    if (!is_within_budget(bytes)) return NULL;
    live_bytes -= (int64_t) malloc_usable_size(block);
    return record_allocation(__libc_realloc(block, bytes));
}

int posix_memalign(void **block, size_t alignment, size_t bytes) {
    *block = is_within_budget(bytes) ? record_allocation(__libc_memalign(alignment, bytes)) : NULL;
    return *block ? 0 : 12;
}

static bool is_ramp_unrounded;

// Replaces the host's function, whose ramp starts and ends at whole pairs. The signature is that of ggml 1.0.
#ifdef REPLACE_YARN_RAMP
void ggml_rope_yarn_corr_dims(int n_dims, int n_ctx_orig, float freq_base, float beta_fast, float beta_slow, bool truncate, float dims[2]) {
    for (int end = 0; end < 2; end++) {
        const float pair = (float) n_dims / 2 * logf((float) n_ctx_orig / (2 * (float) M_PI * (end ? beta_slow : beta_fast))) / logf(freq_base);
        dims[end] = fminf(fmaxf(is_ramp_unrounded || !truncate ? pair : end ? ceilf(pair) : floorf(pair), 0), (float) n_dims - 1);
    }
}
#endif

static void fill_random(Tensor tensor, float magnitude) {
    const int64_t count = ggml_nelements(tensor);
    float *values = malloc((size_t) count * sizeof(float));
    for (int64_t index = 0; index < count; index++) values[index] = magnitude * draw_float(&random_state);
    ggml_quantize_chunk(tensor->type, values, tensor->data, 0, ggml_nrows(tensor), tensor->ne[0], NULL);
    free(values);
}

static Tensor create_random(enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2) {
    Tensor tensor = ggml_new_tensor_3d(ctx, type, ne0, ne1, ne2);
    return fill_random(tensor, 1), tensor;
}

static struct ggml_cgraph *create_graph(Tensor output, size_t size) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(ctx, size, false);
    return ggml_build_forward_expand(graph, output), graph;
}

static void compute_graph(struct ggml_cgraph *graph) {
    static _Alignas(64) uint8_t work_buffer[4 << 20];
    struct ggml_cplan plan = ggml_graph_plan(graph, 1, NULL);
    plan.work_data = work_buffer;
    GGML_ASSERT(plan.work_size <= sizeof work_buffer && ggml_graph_compute(graph, &plan) == GGML_STATUS_SUCCESS);
}

static void compute_tensor(Tensor output) { compute_graph(create_graph(output, 16)); }

static uint64_t hash_tensor(Tensor tensor) {
    uint64_t hash = 0;
    for (size_t index = 0; index < ggml_nbytes(tensor) / 4; index++) hash ^= ((uint32_t *) tensor->data)[index], hash = draw_u64(&hash);
    return hash;
}

static void print_overlapping_results(void) {
    for (int variant = 0; variant < 4; variant++) {
        Tensor buffer = create_random(GGML_TYPE_F32, 4, 16, 1), other = create_random(GGML_TYPE_F32, 3, 16, 1);
        Tensor left = ggml_view_2d(ctx, buffer, 3, 16, 16, 0), right = ggml_view_2d(ctx, buffer, 3, 16, 16, 4);
        compute_tensor(variant == 0   ? ggml_cpy(ctx, left, right)
                       : variant == 1 ? ggml_add_inplace(ctx, buffer, ggml_view_1d(ctx, buffer, 4, 0))
                       : variant == 2 ? ggml_cpy(ctx, other, ggml_view_2d(ctx, buffer, 3, 16, 8, 0))
                                      : ggml_add_inplace(ctx, buffer, buffer));
        printf("%016llx\n", (unsigned long long) hash_tensor(buffer));
    }
}

static void compute_degenerate_data_first(void) {
    Tensor queries = create_random(GGML_TYPE_F32, 128, 1, 8), keys = create_random(GGML_TYPE_F16, 128, 256, 2);
    Tensor attention = ggml_flash_attn_ext(ctx, queries, keys, keys, NULL, 1, 0, 0);
    Tensor input = create_random(GGML_TYPE_F32, 1024, 1, 1), tiny = create_random(GGML_TYPE_F32, 1024, 1, 1);
    Tensor negative = create_random(GGML_TYPE_F32, 32, 1, 1);
    Tensor outputs[] = {attention, ggml_mul_mat(ctx, create_random(GGML_TYPE_Q2_0, 1024, 8, 1), input),
                        ggml_mul_mat(ctx, create_random(GGML_TYPE_F16, 1024, 1, 1), tiny), ggml_softplus(ctx, negative)};
    fill_random(keys, 1e-7f), fill_random(tiny, 1e-9f), ggml_set_f32(negative, -20), ggml_set_f32_1d(input, 0, NAN);
    for (int round = 0; round < 2; round++) {
        for (int index = 0; index < 4; index++) compute_tensor(outputs[index]);
        fill_random(keys, 1), fill_random(tiny, 1), fill_random(negative, 1), fill_random(input, 1);
    }
}

static void print_yarn_result(void) {
    Tensor positions = ggml_set_i32(ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 1), 0);
    Tensor output = ggml_rope_ext(ctx, create_random(GGML_TYPE_F32, 128, 4, 1), positions, NULL, 128, GGML_ROPE_TYPE_NEOX, 8192, 1e6f, 0.25f, 1, 1, 32, 1);
    compute_tensor(output), ggml_set_i32(positions, 20000), compute_tensor(output);
    printf("%016llx\n", (unsigned long long) hash_tensor(output));
}

static int form_count;

static void compute_form(Tensor output) { compute_tensor(output), form_count++; }

static void compute_all_forms(void) {
    const enum ggml_type cache_types[] = {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F32, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0};
    for (int type_index = 0; type_index < 5; type_index++) {
        Tensor cache = create_random(cache_types[type_index], 64, 256, 1), queries = create_random(GGML_TYPE_F32, 64, 1, 2);
        for (int bits = 0; bits < 16; bits++) {
            Tensor mask = bits & 3 ? create_random(GGML_TYPE_F16, 256, 1, 1) : NULL;
            Tensor output = ggml_flash_attn_ext(ctx, queries, cache, cache, mask, 0.1f, bits & 2 ? 8 : 0, bits & 4 ? 30 : 0);
            if (bits & 8) ggml_flash_attn_ext_add_sinks(output, create_random(GGML_TYPE_F32, 2, 1, 1));
            compute_form(output);
        }
        Tensor row = create_random(GGML_TYPE_F32, 64, 1, 1);
        compute_form(ggml_set_rows(ctx, cache, row, ggml_set_zero(ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 1))));
        compute_form(ggml_set_rows(ctx, cache, row, ggml_set_zero(ggml_new_tensor_1d(ctx, GGML_TYPE_I64, 1))));
        if (type_index < 3) compute_form(ggml_mul_mat(ctx, create_random(cache_types[type_index], 256, 1, 1), create_random(GGML_TYPE_F32, 256, 1, 1)));
    }
    Tensor x = create_random(GGML_TYPE_F32, 64, 2, 1), factors = ggml_set_f32(ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 32), 2);
    for (int bits = 0; bits < 16; bits++) {
        const int mode = (int[]) {0, GGML_ROPE_TYPE_NEOX, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_IMROPE}[bits & 3];
        Tensor positions = ggml_set_i32(ggml_new_tensor_1d(ctx, GGML_TYPE_I32, bits & 2 ? 4 : 1), 5), freq_factors = bits & 4 ? factors : NULL;
        const float ext_factor = bits & 8 ? 1 : 0;
        compute_form(bits & 2 ? ggml_rope_multi(ctx, x, positions, freq_factors, 64, (int[]) {11, 11, 10, 0}, mode, 4096, 1e6f, 0.5f, ext_factor, 1, 32, 1)
                              : ggml_rope_ext(ctx, x, positions, freq_factors, 64, mode, 4096, 1e6f, 0.5f, ext_factor, 1, 32, 1));
    }
    for (int bits = 0; bits < 4; bits++) {
        Tensor betas = create_random(GGML_TYPE_F32, 1, 2, 1), gates = create_random(GGML_TYPE_F32, bits & 1 ? 64 : 1, 2, 1);
        compute_form(ggml_gated_delta_net(ctx, x, x, x, gates, betas, create_random(GGML_TYPE_F32, 64, 64, 2), bits & 2 ? 2 : 1));
        compute_form(ggml_concat(ctx, x, x, bits));
    }
    Tensor outputs[] = {ggml_add(ctx, x, x), ggml_mul(ctx, x, x), ggml_div(ctx, x, x), ggml_scale(ctx, x, 0), ggml_scale_bias(ctx, x, 2, 1),
                        ggml_clamp(ctx, x, 0, INFINITY), ggml_clamp(ctx, x, -1, 1), ggml_sigmoid(ctx, x), ggml_silu(ctx, x), ggml_softplus(ctx, x),
                        ggml_swiglu(ctx, x), ggml_swiglu_swapped(ctx, x), ggml_swiglu_split(ctx, x, x), ggml_swiglu_clamp(ctx, x, x, 7),
                        ggml_rms_norm(ctx, x, 0), ggml_rms_norm(ctx, x, 1e-6f), ggml_l2_norm(ctx, x, 1e-6f), ggml_soft_max(ctx, x), ggml_sum_rows(ctx, x),
                        ggml_argsort(ctx, x, GGML_SORT_ORDER_ASC), ggml_argsort(ctx, x, GGML_SORT_ORDER_DESC), ggml_cont(ctx, ggml_transpose(ctx, x))};
    for (size_t index = 0; index < sizeof outputs / sizeof *outputs; index++) compute_form(outputs[index]);
    printf("%d\n", form_count);
}

static void check_large_copy(void) {
    Tensor output = ggml_set_f32(ggml_cont_2d(ctx, ggml_set_f32(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 1024, 16384), 3), 2048, 8192), 0);
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before), compute_tensor(output), getrusage(RUSAGE_SELF, &after);
    GGML_ASSERT(ggml_get_f32_1d(output, 1024 * 16384 - 1) == 3 && after.ru_maxrss - before.ru_maxrss < 16 << 10);
}

static void print_split_allocations(int split_count) {
    struct ggml_cgraph *graphs[256];
    GGML_ASSERT(split_count <= 256);
    for (int index = 0; index < split_count; index++) {
        Tensor hidden = ggml_mul_mat(ctx, create_random(GGML_TYPE_Q2_0, 256, 16, 1), create_random(GGML_TYPE_F32, 256, 1, 1));
        graphs[index] = create_graph(ggml_swiglu(ctx, hidden), 16);
    }
    for (int round = 0; round < 3; round++) {
        allocation_count = 0;
        for (int index = 0; index < split_count; index++) compute_graph(graphs[index]);
    }
    printf("%lld\n", (long long) allocation_count);
}

static const char *get_blas_name(void *device) { return (void) device, "BLAS"; }
static bool support_every_op(void *device, Tensor op) { return device && op; }

static void print_blas_matmuls(void) {
    // The words of a `ggml_backend_device`, with `get_name` and `supports_op`.
    static void (*device[17])(void) = {[0] = (void (*)(void)) get_blas_name, [9] = (void (*)(void)) support_every_op};
    const struct { enum ggml_type type; int64_t row_count; } cases[] = {
        {GGML_TYPE_Q2_0, 64}, {GGML_TYPE_F32, 64}, {GGML_TYPE_BF16, 48}, {GGML_TYPE_F32, 1024}, {GGML_TYPE_Q4_0, 64}};
    for (int index = 0; index < 5; index++) {
        Tensor op = ggml_mul_mat(ctx, create_random(cases[index].type, 512, cases[index].row_count, 1), create_random(GGML_TYPE_F32, 512, 32, 1));
        GGML_ASSERT(ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), op));
        putchar('0' + ggml_backend_dev_supports_op((ggml_backend_dev_t) device, op));
    }
}

// Every weight is +1 and every activation 127, so Ternel's result and the host's are both exact.
static void sweep_heap_limits(void) {
    Tensor weights = ggml_new_tensor_2d(ctx, GGML_TYPE_Q2_0, 256, 256), output = ggml_set_f32(ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 256, 4), 127);
    for (size_t offset = 0; offset < ggml_nbytes(weights); offset++) ((uint8_t *) weights->data)[offset] = offset % 18 == 0 ? 0 : offset % 18 == 1 ? 0x3c : 0xaa;
    // A graph for the host alone, so that the loader's lookups are done.
    compute_tensor(ggml_tanh(ctx, output));
    for (int layer = 0; layer < 200; layer++) {
        output = ggml_scale(ctx, ggml_mul_mat(ctx, weights, output), 1.0f / 256);
        output = layer % 4 ? ggml_cont(ctx, output) : ggml_abs(ctx, output);
    }
    struct ggml_cgraph *graph = create_graph(output, 1024);
    int limit_count = 0;
    for (int64_t budget = 8 << 10; budget < 4 << 20; budget += 24 << 10, limit_count++) {
        if (fork() == 0) {
            max_live_bytes = live_bytes + budget;
            for (int run = 0; run < 2; run++) {
                ggml_set_f32(output, 0), compute_graph(graph);
                GGML_ASSERT(ggml_get_f32_1d(output, 1023) == 127);
            }
            exit(0);
        }
        int status;
        if (wait(&status) < 0 || status != 0) GGML_ABORT("wait status %d with a budget of %lld bytes", status, (long long) budget);
    }
    printf("%d\n", limit_count);
}

int main(int argc, char **argv) {
    GGML_ASSERT(argc >= 2);
    const char *name = argv[1];
    const int argument = argc > 2 ? atoi(argv[2]) : 0;
    ggml_cpu_init();
    ctx = ggml_init((struct ggml_init_params) {160 << 20, NULL, false});
    if (!strcmp(name, "overlap")) print_overlapping_results();
    else if (!strcmp(name, "first-data")) compute_degenerate_data_first();
    else if (!strcmp(name, "yarn")) is_ramp_unrounded = argument, print_yarn_result();
    else if (!strcmp(name, "forms")) compute_all_forms();
    else if (!strcmp(name, "large-copy")) check_large_copy();
    else if (!strcmp(name, "splits")) print_split_allocations(argument);
    else if (!strcmp(name, "blas")) print_blas_matmuls();
    else if (!strcmp(name, "budget")) sweep_heap_limits();
    else GGML_ABORT("unknown case %s", name);
    return fflush(stdout);
}
