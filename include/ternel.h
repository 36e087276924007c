// Ternel: fast CPU kernels for ternary weights in ggml's formats. Written by cbindgen; `make header`
// rewrites it.
//
// The contract of every function:
// - A pointer is valid for the size that is passed with it, and aligned for its C type. Blocks,
//   prepared activations and scratch may have any alignment. Null is an error, even with size 0.
// - An output overlaps no other argument. It may be longer than needed; the rest is left alone.
// - A call that does not return TERNEL_OK has written nothing.
// - Any number of threads may call at once. No function starts a thread or keeps a pointer, and the
//   kernels allocate nothing.
// - Results have the same bits on every CPU, thread count and batch size.

#ifndef TERNEL_H
#define TERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// What a call did. Unless it is `TERNEL_OK`, the call has written nothing.
typedef enum ternel_status {
  TERNEL_OK = 0,
  TERNEL_BAD_POINTER = 1,
  TERNEL_BAD_TYPE = 2,
  TERNEL_BAD_SHAPE = 3,
  TERNEL_SHORT_BUFFER = 4,
  TERNEL_OVERFLOW = 5,
  TERNEL_NOT_FINITE = 6,
} ternel_status;

// What Ternel has done inside hosts, since the process started.
typedef struct ternel_totals {
  // The graphs that have reached Ternel, whether or not it took any of their ops.
  uint64_t graphs;
  // Ternary matmuls.
  uint64_t matmuls;
  uint64_t attention_ops;
  // Norms, gates and the other ops of a layer.
  uint64_t layer_ops;
  // The ops that it handed back, though they are of a kind that it takes.
  uint64_t declined;
  // The latest reason for handing anything back, or null. The text is static.
  const char *reason;
} ternel_totals;

// A format of weights or of activations. The values are ggml's type numbers.
typedef uint32_t ternel_type;

// The product `out[token][row] = dot(weights[row], activations[token])`.
typedef struct ternel_matmul {
  ternel_type weight_type;
  // `TERNEL_Q8_0` or `TERNEL_Q8_K`, whichever the weights take.
  ternel_type activation_type;
  size_t rows;
  // Weights in a row, and values in a token. A multiple of both block lengths.
  size_t length;
  size_t tokens;
  // From 1 to 4096. It guides how the work is cut; any number of threads may then do it.
  size_t threads;
} ternel_matmul;

// What a product needs.
typedef struct ternel_sizes {
  // Prepared activations for one token. Tokens follow one another.
  size_t token_bytes;
  // Prepared activations for all tokens.
  size_t prepared_bytes;
  // Scratch for each thread, at most 4 MiB.
  size_t scratch_bytes;
  // The pieces that the work is cut into.
  size_t shares;
} ternel_sizes;

// The memory of a product.
typedef struct ternel_operands {
  const void *weights;
  size_t weight_bytes;
  // Bytes from one row to the next.
  size_t weight_stride;
  const void *prepared;
  size_t prepared_bytes;
  float *out;
  // Floats in `out`.
  size_t out_count;
  // Floats from one token's results to the next's.
  size_t out_stride;
} ternel_operands;

// 64 weights; element e is the two bits at 2(e mod 4) of byte e/4, less one.
typedef struct ternel_block_q2_0 {
  uint16_t d;
  uint8_t qs[16];
} ternel_block_q2_0;

// 128 weights; bit e mod 8 of byte e/8 is set for +1 and clear for -1.
typedef struct ternel_block_q1_0 {
  uint16_t d;
  uint8_t qs[16];
} ternel_block_q1_0;

// 256 weights in base 3, five in each byte of `qs` and four in each of `qh`.
typedef struct ternel_block_tq1_0 {
  uint8_t qs[48];
  uint8_t qh[4];
  uint16_t d;
} ternel_block_tq1_0;

// 256 weights; in each run of 32 bytes, bits 2n and 2n+1 of byte m are element 32n + m, less one.
typedef struct ternel_block_tq2_0 {
  uint8_t qs[64];
  uint16_t d;
} ternel_block_tq2_0;

// 128 weights in Q2_0's order.
typedef struct ternel_block_pq2_0 {
  uint16_t d;
  uint8_t qs[32];
} ternel_block_pq2_0;

// 128 weights in TQ1_0's coding.
typedef struct ternel_block_ptq1_0 {
  uint8_t qs[24];
  uint8_t qh[2];
  uint16_t d;
} ternel_block_ptq1_0;

// 32 activations.
typedef struct ternel_block_q8_0 {
  uint16_t d;
  int8_t qs[32];
} ternel_block_q8_0;

// 256 activations. `bsums` holds the sum of each 16; Ternel writes it and never reads it.
typedef struct ternel_block_q8_K {
  float d;
  int8_t qs[256];
  int16_t bsums[16];
} ternel_block_q8_K;

// Weights: 64 in 18 bytes. Takes Q8_0.
#define TERNEL_Q2_0 42

// Weights: 128 in 18 bytes. Takes Q8_0.
#define TERNEL_Q1_0 41

// Weights: 256 in 54 bytes. Takes Q8_K or Q8_0.
#define TERNEL_TQ1_0 34

// Weights: 256 in 66 bytes. Takes Q8_K.
#define TERNEL_TQ2_0 35

// Weights: 128 in 34 bytes. Takes Q8_K or Q8_0.
#define TERNEL_PQ2_0 142

// Weights: 128 in 28 bytes. Takes Q8_0.
#define TERNEL_PTQ1_0 143

// Activations: 32 in 34 bytes.
#define TERNEL_Q8_0 8

// Activations: 256 in 292 bytes.
#define TERNEL_Q8_K 15

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *ternel_version(void);

// The tier in use: "portable", "avx2", "avxvnni", "avx512", "dotprod" or "i8mm".
const char *ternel_isa(void);

// Tells a program whether Ternel is at work in its ggml.
struct ternel_totals ternel_activity(void);

// Has Ternel take over in every shared ggml that is loaded by now, with no preload and no plug-in. It affects
// the models and contexts that are made afterwards. Returns how many CPU libraries it took over in.
size_t ternel_attach(void);

// What a `ternel_status` means. The text is static.
const char *ternel_status_message(uint32_t status);

// This thread's latest error, with the argument and the sizes at fault. The next error replaces it.
const char *ternel_last_error(void);

// Checks a product and gives its sizes.
enum ternel_status ternel_matmul_sizes(const struct ternel_matmul *matmul, struct ternel_sizes *sizes);

// Quantizes `tokens` tokens as ggml does on x86 and prepares them. They start `stride` floats apart
// among the `count` at `values`. Threads may each prepare some tokens: token t belongs at
// `t * token_bytes`. The result serves any product with the same types and length, in this process.
enum ternel_status ternel_prepare_f32(const struct ternel_matmul *matmul,
                                      size_t tokens,
                                      const float *values,
                                      size_t count,
                                      size_t stride,
                                      void *prepared,
                                      size_t prepared_bytes);

// As `ternel_prepare_f32`, for tokens that are already quantized and start `stride` bytes apart.
enum ternel_status ternel_prepare_quantized(const struct ternel_matmul *matmul,
                                            size_t tokens,
                                            const void *blocks,
                                            size_t bytes,
                                            size_t stride,
                                            void *prepared,
                                            size_t prepared_bytes);

// Computes share `share`, from 0 to `shares - 1`, on the calling thread. The product is complete
// once each share has been computed with the same `matmul`. Threads may compute different shares at
// once, each with its own scratch, whose contents do not matter.
enum ternel_status ternel_matmul_compute(const struct ternel_matmul *matmul,
                                         const struct ternel_operands *operands,
                                         size_t share,
                                         void *scratch,
                                         size_t scratch_bytes);

// Gives the elements and the bytes in one block of a weight or activation type.
enum ternel_status ternel_block_geometry(ternel_type type_id, size_t *length, size_t *bytes);

// Gives the scale of block `index` of a row of weights.
enum ternel_status ternel_block_scale(ternel_type type_id,
                                      const void *row,
                                      size_t row_bytes,
                                      size_t index,
                                      float *scale);

// Writes a row's weights as -1, 0, +1 or +2, without their scales.
enum ternel_status ternel_unpack(ternel_type type_id,
                                 const void *row,
                                 size_t row_bytes,
                                 int8_t *out,
                                 size_t out_count);

// Writes a row's weights times their scales.
enum ternel_status ternel_dequantize(ternel_type type_id,
                                     const void *row,
                                     size_t row_bytes,
                                     float *out,
                                     size_t out_count);

// Quantizes whole blocks of floats. Weight types follow ggml's reference quantizers, and refuse NaN
// and infinities. Activation types follow ggml on x86, for any value.
enum ternel_status ternel_quantize(ternel_type type_id,
                                   const float *values,
                                   size_t count,
                                   void *out,
                                   size_t out_bytes);

// The dot product of a row of weights with quantized activations of the same length.
enum ternel_status ternel_dot(ternel_type weight_type,
                              const void *row,
                              size_t row_bytes,
                              ternel_type activation_type,
                              const void *activations,
                              size_t activation_bytes,
                              float *result);

// The dot product of a row of weights with as many floats, in one order on every CPU.
enum ternel_status ternel_dot_f32(ternel_type type_id,
                                  const void *row,
                                  size_t row_bytes,
                                  const float *values,
                                  size_t count,
                                  float *result);

// The Q2_0 dot product with ggml's signature: `*s` becomes the product of the `n` weights at `vx`
// and the `n` Q8_0 activations at `vy`. `bs`, `bx` and `by` are ignored. It always runs Ternel's
// kernel. It prints one line and aborts unless `nrc` is 1, `n` is a multiple of 64 from 0 up, and no
// pointer is null.
void ternel_vec_dot_q2_0_q8_0(int n,
                              float *s,
                              size_t bs,
                              const void *vx,
                              size_t bx,
                              const void *vy,
                              size_t by,
                              int nrc);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TERNEL_H */

// ggml's own dot products, which the library also exports, with the signature and the contract of
// ternel_vec_dot_q2_0_q8_0. Where a loaded ggml has the function, that one answers calls with nrc
// above 1, and all calls if its blocks differ. ggml's internal quants.h declares them too.
#ifndef TERNEL_GGML_NAMES
#define TERNEL_GGML_NAMES
#ifdef __cplusplus
extern "C" {
#endif
typedef void ternel_ggml_vec_dot(int n, float *s, size_t bs, const void *vx, size_t bx, const void *vy,
                                 size_t by, int nrc);
ternel_ggml_vec_dot ggml_vec_dot_q2_0_q8_0, ggml_vec_dot_q1_0_q8_0, ggml_vec_dot_tq1_0_q8_K,
    ggml_vec_dot_tq2_0_q8_K, ggml_vec_dot_pq2_0_q8_0, ggml_vec_dot_pq2_0_q8_K, ggml_vec_dot_ptq1_0_q8_0;
#ifdef __cplusplus
}
#endif
#endif
