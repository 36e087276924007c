// Compares Ternel with a llama.cpp build, bit for bit.
//
//   harness HOST [SEED]
//
// HOST is a libggml-cpu, or a build or release directory that contains one.
#define _GNU_SOURCE
#include "random.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <ternel.h>
#include <time.h>

#ifndef CASE_COUNT
#define CASE_COUNT 200000
#endif

// The most widely supported variant of a release whose generic C has fused multiply-adds.
#ifdef __aarch64__
#define BASELINE_VARIANT "libggml-cpu-armv8.0_1.so"
#else
#define BASELINE_VARIANT "libggml-cpu-haswell.so"
#endif

enum { MAX_ROW_LENGTH = 17408, POOL_LENGTH = 1 << 20, BATCH_SIZE = 500, BATCHES_PER_POOL = 20 };

typedef struct {
    const char *name;
    ternel_type type;
    size_t block_length, block_bytes, scale_offset;
} Format;

static const Format q8_0 = {"q8_0", TERNEL_Q8_0, 32, 34, 0}, q8_K = {"q8_K", TERNEL_Q8_K, 256, 292, 0};

// A weight format, and the activation formats that a host can multiply it with.
static const struct {
    Format weights;
    const Format *activations[3];
} pairings[] = {
    {{"q2_0", TERNEL_Q2_0, 64, 18, 0}, {&q8_0}},
    {{"q1_0", TERNEL_Q1_0, 128, 18, 0}, {&q8_0}},
    {{"tq1_0", TERNEL_TQ1_0, 256, 54, 52}, {&q8_K}},
    {{"tq2_0", TERNEL_TQ2_0, 256, 66, 64}, {&q8_K}},
    {{"pq2_0", TERNEL_PQ2_0, 128, 34, 0}, {&q8_K, &q8_0}},
    {{"ptq1_0", TERNEL_PTQ1_0, 128, 28, 26}, {&q8_0}},
};

// The first fields of ggml_type_traits_cpu. They also give the functions of a host that hides its symbols.
typedef struct {
    void (*from_float)(const float *, void *, int64_t);
    ternel_ggml_vec_dot *vec_dot;
    ternel_type vec_dot_type;
} TypeTraits;

typedef struct {
    int length;
    const uint8_t *weights, *activations;
    float expected, actual;
} DotCase;

static void *host;
static uint64_t rng;

static void exit_with_error(const char *message, const char *detail) {
    fprintf(stderr, "harness: %s%s\n", message, detail);
    exit(2);
}

static void *open_host(const char *path) {
    const char *directories[] = {"", "bin/", "build/bin/", "lib/"}, *names[] = {BASELINE_VARIANT, "libggml-cpu.so"};
    char file[4096];
    struct stat status;
    snprintf(file, sizeof file, "%s%s", strchr(path, '/') ? "" : "./", path);
    for (int i = 0; stat(file, &status) != 0 || S_ISDIR(status.st_mode); i++) {
        if (i == 8) exit_with_error("found no libggml-cpu in ", path);
        snprintf(file, sizeof file, "%s/%s%s", path, directories[i / 2], names[i % 2]);
    }
    void *handle = dlopen(file, RTLD_LAZY | RTLD_LOCAL);
    if (!handle) exit_with_error("", dlerror());
    printf("host: %s\n", file);
    return handle;
}

// Returns the host's function whose name is `pattern` with the two strings substituted, or NULL.
// A lookup by handle skips preloaded libraries; the address is checked to confirm that.
static void *find_function(const char *pattern, const char *first, const char *second) {
    char name[96];
    snprintf(name, sizeof name, pattern, first, second);
    void *address = dlsym(host, name);
    Dl_info found, ternel;
    if (address && dladdr(address, &found) && dladdr(ternel_version(), &ternel) && found.dli_fbase == ternel.dli_fbase)
        exit_with_error("the oracle resolves to Ternel's own ", name);
    return address;
}

static const TypeTraits *get_type_traits(ternel_type type) {
    const TypeTraits *(*get_traits)(ternel_type) = find_function("%s", "ggml_get_type_traits_cpu", NULL);
    return get_traits(type);
}

static double get_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double) time.tv_sec + 1e-9 * (double) time.tv_nsec;
}

static int has_same_bits(float a, float b) {
    return memcmp(&a, &b, sizeof a) == 0 || (isnan(a) && isnan(b));
}

// Computes the generic C's dot product, with or without fused multiply-adds.
// `magnitude` receives a bound on the sum of the absolute terms, which scales the rounding error of any order.
static float compute_reference_dot(const Format *format, const Format *activation, const DotCase *dot_case, int is_fused,
                                   double *magnitude) {
    void (*convert_f16)(const void *, float *, int64_t) = find_function("%s", "ggml_fp16_to_fp32_row", NULL);
    const int is_q8_K = activation == &q8_K;
    const size_t group_length = is_q8_K ? format->block_length : activation->block_length;
    float total = 0;
    *magnitude = 0;
    for (size_t start = 0; start < (size_t) dot_case->length; start += format->block_length) {
        const uint8_t *block = dot_case->weights + start / format->block_length * format->block_bytes;
        int8_t weights[256];
        float scale, activation_scale, block_sum = 0;
        convert_f16(block + format->scale_offset, &scale, 1);
        ternel_unpack(format->type, block, format->block_bytes, weights, sizeof weights);
        for (size_t offset = 0; offset < format->block_length; offset += group_length) {
            const uint8_t *input = dot_case->activations + (start + offset) / activation->block_length * activation->block_bytes;
            const int8_t *values = (const int8_t *) input + (is_q8_K ? 4 : 2) + (start + offset) % activation->block_length;
            if (is_q8_K) memcpy(&activation_scale, input, 4); else convert_f16(input, &activation_scale, 1);
            int dot = 0;
            for (size_t i = 0; i < group_length; i++) dot += weights[offset + i] * values[i];
            *magnitude += fabs((double) scale * activation_scale) * 256 * (double) group_length;
            block_sum += is_q8_K ? (float) dot : activation_scale * (float) dot;
            if (is_q8_K) scale *= activation_scale;
        }
        total = is_fused ? fmaf(scale, block_sum, total) : scale * block_sum + total;
    }
    return total;
}

static void fill_activations(const Format *activation, uint8_t *pool, int is_extreme, int excludes_minus_128) {
    const size_t block_count = POOL_LENGTH / activation->block_length;
    fill_random_blocks(&rng, pool, block_count, activation->block_bytes, 0, is_extreme && activation == &q8_0);
    if (activation == &q8_0) {
        for (size_t i = 0; i < block_count * 34 && excludes_minus_128; i++) pool[i] += i % 34 > 1 && pool[i] == 128;
        return;
    }
    for (ternel_block_q8_K *block = (void *) pool; block < (ternel_block_q8_K *) pool + block_count; block++) {
        block->d = ldexpf(draw_float(&rng), is_extreme ? (int) draw_below(&rng, 80) - 40 : -5);
        memset(block->bsums, 0, sizeof block->bsums);
        for (int i = 0; i < 256; i++) block->bsums[i / 16] += block->qs[i];
    }
}

static DotCase draw_case(const Format *format, const Format *activation, const uint8_t *weights, const uint8_t *activations) {
    const size_t unit = format->block_length > activation->block_length ? format->block_length : activation->block_length;
    const size_t length = unit * draw_below(&rng, draw_below(&rng, 2) ? 18 : MAX_ROW_LENGTH / unit + 1), max_start = POOL_LENGTH - MAX_ROW_LENGTH;
    weights += draw_below(&rng, max_start / format->block_length) * format->block_bytes;
    activations += draw_below(&rng, max_start / activation->block_length) * activation->block_bytes;
    return (DotCase) {(int) length, weights, activations, NAN, NAN};
}

static void compute_ternel_dot(const Format *format, const Format *activation, DotCase *dot_case) {
    const size_t length = (size_t) dot_case->length;
    if (format->type == TERNEL_Q2_0)
        ggml_vec_dot_q2_0_q8_0(dot_case->length, &dot_case->actual, 0, dot_case->weights, 0, dot_case->activations, 0, 1);
    else
        ternel_dot(format->type, dot_case->weights, length / format->block_length * format->block_bytes, activation->type,
                   dot_case->activations, length / activation->block_length * activation->block_bytes, &dot_case->actual);
}

// Returns 1 if any dot product differs by more than the host's rounding order explains.
static int compare_dots(const Format *format, const Format *activation) {
    ternel_ggml_vec_dot *oracle = find_function("ggml_vec_dot_%s_%s_generic", format->name, activation->name);
    if (!oracle) oracle = find_function("ggml_vec_dot_%s_%s", format->name, activation->name);
    // The traits' function may be a SIMD kernel, which cannot negate -128. No quantizer produces that value.
    const int uses_traits = !oracle && get_type_traits(format->type)->vec_dot_type == activation->type;
    if (uses_traits) oracle = get_type_traits(format->type)->vec_dot;
    printf("%-6s x %s dot: ", format->name, activation->name);
    if (!oracle) return puts("not in this host"), 0;
    uint8_t *weights = malloc(POOL_LENGTH), *activations = malloc(2 * POOL_LENGTH);
    long mismatch_count = 0, unfused_count = 0, reordered_count = 0;
    double host_seconds = 0, ternel_seconds = 0;
    DotCase cases[BATCH_SIZE], first_mismatch = {0};
    for (int batch = 0; batch < CASE_COUNT / BATCH_SIZE; batch++) {
        if (batch % BATCHES_PER_POOL == 0) {
            const int is_extreme = batch / BATCHES_PER_POOL % 2;
            fill_random_blocks(&rng, weights, POOL_LENGTH / format->block_length, format->block_bytes, format->scale_offset, is_extreme);
            fill_activations(activation, activations, is_extreme, uses_traits);
        }
        for (int i = 0; i < BATCH_SIZE; i++) cases[i] = draw_case(format, activation, weights, activations);
        const double host_start = get_seconds();
        for (int i = 0; i < BATCH_SIZE; i++) oracle(cases[i].length, &cases[i].expected, 0, cases[i].weights, 0, cases[i].activations, 0, 1);
        const double ternel_start = get_seconds();
        for (int i = 0; i < BATCH_SIZE; i++) compute_ternel_dot(format, activation, &cases[i]);
        host_seconds += ternel_start - host_start, ternel_seconds += get_seconds() - ternel_start;
        for (const DotCase *dot_case = cases; dot_case < cases + BATCH_SIZE; dot_case++) {
            double magnitude;
            if (has_same_bits(dot_case->actual, dot_case->expected)) continue;
            const float fused = compute_reference_dot(format, activation, dot_case, 1, &magnitude);
            if (!has_same_bits(dot_case->actual, fused) || !(fabs((double) fused - dot_case->expected) <= 1e-6 * magnitude)) {
                if (mismatch_count++ == 0) first_mismatch = *dot_case;
            } else if (has_same_bits(dot_case->expected, compute_reference_dot(format, activation, dot_case, 0, &magnitude))) {
                unfused_count++;
            } else {
                reordered_count++;
            }
        }
    }
    printf("%d cases, %ld differ; host %.2f s, Ternel %.2f s\n", CASE_COUNT, mismatch_count, host_seconds, ternel_seconds);
    if (mismatch_count)
        printf("%-6s at row length %d the host returns %a and Ternel %a\n", format->name, first_mismatch.length,
               first_mismatch.expected, first_mismatch.actual);
    if (unfused_count + reordered_count)
        printf("%-6s this host rounds differently in %ld cases: it %s. Ternel has the fused bits in each.\n", format->name,
               unfused_count + reordered_count, reordered_count ? "sums in another order" : "does not fuse multiply-adds");
    free(weights), free(activations);
    return mismatch_count != 0;
}

// Writes blocks of 256 floats with varied exponents. Some are all signed zeros, and some hold rounding ties.
static void fill_floats(float *values, size_t count) {
    for (size_t start = 0; start < count; start += 256) {
        const int exponent = (int) draw_below(&rng, 44) - 30, kind = (int) draw_below(&rng, 8);
        for (size_t i = start; i < start + 256; i++) {
            const float value = draw_float(&rng);
            values[i] = ldexpf(kind == 0 ? 0 * value : kind == 1 ? roundf(2 * value) / 2 : kind == 2 ? roundf(254 * value) / 2 : value, exponent);
        }
    }
}

// Returns 1 if quantizing or dequantizing weights differs. A difference in quantizing activations is only reported.
static int compare_conversions(const Format *format, const Format *activation) {
    void (*quantize)(const float *, void *, int64_t) = find_function("quantize_row_%s_ref", format->name, NULL);
    void (*dequantize)(const void *, float *, int64_t) = find_function("dequantize_row_%s", format->name, NULL);
    if (!quantize) return printf("%-6s quantize and dequantize: not compared, since this host has no quantizer\n", format->name), 0;
    static float values[POOL_LENGTH], expected[POOL_LENGTH], actual[POOL_LENGTH];
    const size_t block_count = POOL_LENGTH / format->block_length, bytes = block_count * format->block_bytes;
    fill_floats(values, POOL_LENGTH);
    quantize(values, expected, POOL_LENGTH);
    const int quantize_differs = ternel_quantize(format->type, values, POOL_LENGTH, actual, bytes) || memcmp(expected, actual, bytes);

    const float special_values[] = {NAN, INFINITY, -INFINITY, 1e-44f, 3e38f};
    for (int i = 0; i < 2000; i++) values[draw_below(&rng, POOL_LENGTH)] = special_values[i % 5];
    memset(expected, 0, sizeof expected), memset(actual, 0, sizeof actual);
    get_type_traits(activation->type)->from_float(values, expected, POOL_LENGTH);
    const int activations_differ =
        ternel_quantize(activation->type, values, POOL_LENGTH, actual, sizeof actual) || memcmp(expected, actual, sizeof actual);

    fill_random_blocks(&rng, (uint8_t *) values, block_count, format->block_bytes, format->scale_offset, 1);
    dequantize(values, expected, POOL_LENGTH);
    const int dequantize_differs = ternel_dequantize(format->type, values, bytes, actual, POOL_LENGTH) || memcmp(expected, actual, sizeof actual);
    printf("%-6s quantize %s, dequantize %s, %s %s\n", format->name, quantize_differs ? "DIFFERS" : "equal",
           dequantize_differs ? "DIFFERS" : "equal", activation->name, activations_differ ? "rounds differently in this host" : "equal");
    return quantize_differs || dequantize_differs;
}

int main(int argc, char **argv) {
    if (argc < 2 || !*argv[1]) exit_with_error("usage: harness HOST [SEED], where HOST is a llama.cpp directory or a libggml-cpu", "");
    host = open_host(argv[1]);
    rng = argc > 2 ? strtoull(argv[2], NULL, 10) : (uint64_t) time(NULL);
    printf("seed %llu, Ternel %s, ISA %s\n", (unsigned long long) rng, ternel_version(), ternel_isa());
    void (*initialize)(void) = find_function("%s", "ggml_cpu_init", NULL);
    int64_t (*get_block_length)(ternel_type) = find_function("%s", "ggml_blck_size", NULL);
    if (!initialize || !get_block_length) exit_with_error("not a ggml CPU library: ", argv[1]);
    initialize();
    int has_failed = 0, compared_count = 0;
    for (size_t i = 0; i < sizeof pairings / sizeof *pairings; i++) {
        const Format *format = &pairings[i].weights, *const *activations = pairings[i].activations;
        if (!find_function("dequantize_row_%s", format->name, NULL)) {
            printf("%-6s is not in this host\n", format->name);
        } else if (get_block_length(format->type) != (int64_t) format->block_length) {
            printf("%-6s has another block length in this host\n", format->name);
        } else {
            for (int k = 0; activations[k]; k++) has_failed |= compare_dots(format, activations[k]);
            has_failed |= compare_conversions(format, activations[0]);
            compared_count++;
        }
    }
    if (!compared_count) exit_with_error("this host has no ternary type to compare", "");
    puts(has_failed ? "FAILED" : "OK");
    return has_failed;
}
