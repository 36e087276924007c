// A threaded Q2_0 matmul through the C API.
//   cc matmul.c $(pkg-config --cflags --libs ternel) -lpthread
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <ternel.h>

enum { ROWS = 512, LENGTH = 1024, TOKENS = 24, THREADS = 4 };

static const ternel_matmul matmul = {TERNEL_Q2_0, TERNEL_Q8_0, ROWS, LENGTH, TOKENS, THREADS};
static ternel_sizes sizes;
static ternel_operands operands;
static atomic_size_t next_chunk;

static void check_status(ternel_status status) {
    if (status != TERNEL_OK) {
        fprintf(stderr, "%s\n", ternel_last_error());
        exit(1);
    }
}

static void *compute_chunks(void *scratch) {
    for (size_t chunk_index; (chunk_index = next_chunk++) < sizes.shares;)
        check_status(ternel_matmul_compute(&matmul, &operands, chunk_index, scratch, sizes.scratch_bytes));
    free(scratch);
    return NULL;
}

int main(void) {
    static float values[ROWS * LENGTH], input[TOKENS * LENGTH], out[TOKENS * ROWS];
    static ternel_block_q2_0 weights[ROWS][LENGTH / 64];
    for (int i = 0; i < ROWS * LENGTH; i++) values[i] = i / LENGTH % 3 - 1; // rows of -1, 0 and +1
    for (int i = 0; i < TOKENS * LENGTH; i++) input[i] = 127;
    check_status(ternel_quantize(TERNEL_Q2_0, values, ROWS * LENGTH, weights, sizeof weights));

    check_status(ternel_matmul_sizes(&matmul, &sizes));
    void *prepared = malloc(sizes.prepared_bytes);
    check_status(ternel_prepare_f32(&matmul, TOKENS, input, TOKENS * LENGTH, LENGTH, prepared, sizes.prepared_bytes));
    operands = (ternel_operands){
        .weights = weights, .weight_bytes = sizeof weights, .weight_stride = sizeof weights[0],
        .prepared = prepared, .prepared_bytes = sizes.prepared_bytes,
        .out = out, .out_count = TOKENS * ROWS, .out_stride = ROWS,
    };

    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, compute_chunks, malloc(sizes.scratch_bytes)) != 0) return 1;
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    free(prepared);
    printf("%g %g %g ... %g\n", out[0], out[1], out[2], out[TOKENS * ROWS - 2]);
    return 0;
}
