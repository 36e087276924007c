// Checks the C API's error statuses and messages. With an argument, makes that invalid call through ggml's signature instead.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ternel.h>

static float out[1024], values[256];
static unsigned char row[18 * 4], blocks[34 * 8], prepared[1024], scratch[1 << 16];
static int failure_count;

#define EXPECT_ERROR(call, status, message_part) expect_error(#call, call, status, message_part)

static void expect_error(const char *call, ternel_status actual, ternel_status expected, const char *message_part) {
    int is_output_unchanged = 1;
    for (size_t i = 0; i < sizeof out / sizeof *out; i++) is_output_unchanged &= out[i] == 7;
    if (actual != expected || !strstr(ternel_last_error(), message_part) || !is_output_unchanged || !*ternel_status_message(actual)) {
        printf("%s: status %d, \"%s\", output %s\n", call, actual, ternel_last_error(), is_output_unchanged ? "unchanged" : "written");
        failure_count++;
    }
}

static void make_invalid_call(const char *fault) {
    const int n = !strcmp(fault, "negative") ? -64 : !strcmp(fault, "partial") ? 96 : 64;
    ternel_ggml_vec_dot *dot = getenv("TERNEL_NAME") ? ternel_vec_dot_q2_0_q8_0 : ggml_vec_dot_q2_0_q8_0;
    dot(n, out, 0, strcmp(fault, "null") ? row : NULL, 0, blocks, 0, strcmp(fault, "nrc") ? 1 : 2);
}

int main(int argc, char **argv) {
    if (argc > 1) {
        make_invalid_call(argv[1]);
        return 0;
    }
    for (size_t i = 0; i < sizeof out / sizeof *out; i++) out[i] = 7;
    size_t length, bytes;
    EXPECT_ERROR(ternel_block_geometry(2, &length, &bytes), TERNEL_BAD_TYPE, "unknown");
    EXPECT_ERROR(ternel_block_scale(TERNEL_Q2_0, row, 72, 4, out), TERNEL_SHORT_BUFFER, "holds 72 elements, but 90");
    EXPECT_ERROR(ternel_dequantize(TERNEL_Q2_0, row, 19, out, 1024), TERNEL_BAD_SHAPE, "`row_bytes` (19) is not a multiple of the block size (18)");
    EXPECT_ERROR(ternel_dequantize(TERNEL_Q2_0, row, 72, out, 255), TERNEL_SHORT_BUFFER, "holds 255 elements, but 256");
    EXPECT_ERROR(ternel_unpack(TERNEL_Q2_0, NULL, 72, (int8_t *) out, 256), TERNEL_BAD_POINTER, "row");
    EXPECT_ERROR(ternel_dot(TERNEL_Q2_0, row, 72, TERNEL_Q8_K, blocks, 272, out), TERNEL_BAD_TYPE, "do not support Q8_K");
    EXPECT_ERROR(ternel_dot(TERNEL_Q2_0, row, 72, TERNEL_Q8_0, blocks, 238, out), TERNEL_BAD_SHAPE, "238");
    EXPECT_ERROR(ternel_dot_f32(TERNEL_Q2_0, row, 72, values, SIZE_MAX, out), TERNEL_OVERFLOW, "values");
    values[200] = INFINITY;
    EXPECT_ERROR(ternel_quantize(TERNEL_Q2_0, values, 256, out, 72), TERNEL_NOT_FINITE, "`values[200]`");

    const ternel_matmul valid_matmul = {TERNEL_Q2_0, TERNEL_Q8_0, 2, 128, 2, 1};
    const ternel_operands valid_operands = {row, 72, 36, prepared, sizeof prepared, out, 4, 2};
    ternel_matmul matmul;
    ternel_operands operands;
#define COMPUTE(change) (matmul = valid_matmul, operands = valid_operands, change, ternel_matmul_compute(&matmul, &operands, 0, scratch, sizeof scratch))
    EXPECT_ERROR(COMPUTE(matmul.length = 96), TERNEL_BAD_SHAPE, "96");
    EXPECT_ERROR(COMPUTE(matmul.threads = 0), TERNEL_BAD_SHAPE, "threads");
    EXPECT_ERROR(COMPUTE(matmul.rows = SIZE_MAX), TERNEL_OVERFLOW, "`weights`");
    EXPECT_ERROR(COMPUTE(matmul.tokens = SIZE_MAX / 8), TERNEL_OVERFLOW, "`prepared`");
    EXPECT_ERROR(COMPUTE(operands.weight_bytes = 71), TERNEL_SHORT_BUFFER, "holds 71 elements, but 72");
    EXPECT_ERROR(COMPUTE(operands.weight_stride = 35), TERNEL_BAD_SHAPE, "stride");
    EXPECT_ERROR(COMPUTE(operands.weight_stride = SIZE_MAX), TERNEL_OVERFLOW, "`weights`");
    EXPECT_ERROR(COMPUTE(operands.prepared_bytes = 8), TERNEL_SHORT_BUFFER, "prepared");
    EXPECT_ERROR(COMPUTE(operands.out_count = 3), TERNEL_SHORT_BUFFER, "`out`");
    EXPECT_ERROR(COMPUTE(operands.out = NULL), TERNEL_BAD_POINTER, "out");
    EXPECT_ERROR(ternel_matmul_compute(&valid_matmul, &valid_operands, 1, scratch, sizeof scratch), TERNEL_BAD_SHAPE, "`chunk_index` (1)");
    EXPECT_ERROR(ternel_matmul_compute(&valid_matmul, &valid_operands, 0, scratch, 8), TERNEL_SHORT_BUFFER, "scratch");
    EXPECT_ERROR(ternel_matmul_compute(NULL, &valid_operands, 0, scratch, sizeof scratch), TERNEL_BAD_POINTER, "matmul");
    EXPECT_ERROR(ternel_matmul_sizes(&valid_matmul, NULL), TERNEL_BAD_POINTER, "sizes");
    EXPECT_ERROR(ternel_prepare_f32(&valid_matmul, 2, values, 255, 128, out, 4096), TERNEL_SHORT_BUFFER, "holds 255 elements, but 256");
    EXPECT_ERROR(ternel_prepare_quantized(&valid_matmul, 2, blocks, 272, 136, out, 100), TERNEL_SHORT_BUFFER, "prepared");

    // Valid calls: a row of +1 at scale 2, multiplied by activations of 127.
    for (int i = 0; i < 256; i++) values[i] = 2;
    float scale = 0, float_dot = 0, quantized_dot = 0;
    int8_t weights[256];
    failure_count += ternel_quantize(TERNEL_Q2_0, values, 256, row, 72) || ternel_block_scale(TERNEL_Q2_0, row, 72, 3, &scale);
    for (int i = 0; i < 256; i++) values[i] = 127;
    failure_count += ternel_quantize(TERNEL_Q8_0, values, 256, blocks, 272) || ternel_unpack(TERNEL_Q2_0, row, 72, weights, 256);
    failure_count += ternel_dot(TERNEL_Q2_0, row, 72, TERNEL_Q8_0, blocks, 272, &quantized_dot);
    failure_count += ternel_dot_f32(TERNEL_Q2_0, row, 72, values, 256, &float_dot);
    failure_count += ternel_prepare_quantized(&valid_matmul, 2, blocks, 272, 136, prepared, sizeof prepared) || COMPUTE(matmul.threads = 1);
    failure_count += ternel_block_geometry(TERNEL_PTQ1_0, &length, &bytes) || length != 128 || bytes != 28;
    failure_count += scale != 2 || weights[255] != 1 || float_dot != 65024 || quantized_dot != 65024 || out[3] != 32512;
    printf("%s %s: %d failures\n", ternel_version(), ternel_isa(), failure_count);
    return failure_count != 0;
}
