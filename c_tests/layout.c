// Compiles only if Ternel's blocks, type numbers and signatures are ggml's. It is C11 and C++17.
#include <assert.h>
#include <ternel.h>

#ifdef __cplusplus
#define GGML_COMMON_DECL_CPP
#else
#define GGML_COMMON_DECL_C
#include <stdalign.h>
#endif
#include <ggml-common.h>
#include <ggml-cpu.h>
#include <ggml-cpu/quants.h>

#define SAME_FIELD(name, field) \
    static_assert(offsetof(block_##name, field) == offsetof(ternel_block_##name, field), #name "." #field)
#define SAME_BLOCK(name, NAME)                                                  \
    static_assert(sizeof(block_##name) == sizeof(ternel_block_##name), #name);   \
    static_assert(alignof(block_##name) == alignof(ternel_block_##name), #name); \
    static_assert(GGML_TYPE_##NAME == TERNEL_##NAME, #name);                     \
    SAME_FIELD(name, d);                                                        \
    SAME_FIELD(name, qs)

SAME_BLOCK(q2_0, Q2_0);
SAME_BLOCK(q1_0, Q1_0);
SAME_BLOCK(tq1_0, TQ1_0);
SAME_BLOCK(tq2_0, TQ2_0);
SAME_BLOCK(q8_0, Q8_0);
SAME_BLOCK(q8_K, Q8_K);
SAME_FIELD(tq1_0, qh);
SAME_FIELD(q8_K, bsums);
static_assert(QK2_0 == 64 && QK1_0 == 128 && QK_K == 256 && QK8_0 == 32, "block lengths");

ggml_vec_dot_t both_names[] = {ggml_vec_dot_q2_0_q8_0, ternel_vec_dot_q2_0_q8_0};
