// Uses models in the ways that affect the lifetime of their repacked copies. Each line of output describes one run: the
// hash of its logits, the address of the model's mapping, the resident KiB of that mapping, the KiB of address space
// in use, without the heap's free blocks, and the number of allocations that have been refused.
//
//   model_lifetimes reload MODEL...        loads, runs and frees the models in turn, 50 times in all
//   model_lifetimes concurrent MODEL       starts two contexts at the same moment
//   model_lifetimes fork MODEL             runs in a child before and after the parent's first run, then in the parent
//   model_lifetimes fail MODEL N           refuses every anonymous mmap after the first N; link with -rdynamic
//   model_lifetimes abort MODEL            aborts the first graph, then runs
#define _GNU_SOURCE
#include <errno.h>
#include <llama.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROMPT_LENGTH = 12, LOAD_COUNT = 50 };

static struct llama_model *model;
static const char *model_path;
static int allowed_mmap_count = -1, refused_mmap_count, decode_count = 3;
static pthread_barrier_t start_barrier;

// glibc's allocator does not call this symbol, so only explicit mappings fail.
void *mmap(void *address, size_t length, int protection, int flags, int descriptor, off_t offset) {
    if (flags & MAP_ANONYMOUS && allowed_mmap_count == 0) return refused_mmap_count++, errno = ENOMEM, MAP_FAILED;
    if (flags & MAP_ANONYMOUS && allowed_mmap_count > 0) allowed_mmap_count--;
    return (void *) syscall(SYS_mmap, address, length, protection, flags, descriptor, offset);
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void) unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static bool request_abort(void *unused) { return (void) unused, true; }

static void load_model(const char *path) {
    model = llama_model_load_from_file(model_path = path, llama_model_default_params());
    GGML_ASSERT(model);
}

static struct llama_context *create_context(int thread_count) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = thread_count;
    struct llama_context *context = llama_init_from_model(model, params);
    GGML_ASSERT(context);
    return context;
}

static void print_run(uint64_t hash) {
    size_t address = 0, resident_kib = 0, address_space_kib = 0, start, end, value;
    bool is_model = false;
    FILE *file = fopen("/proc/self/smaps", "r");
    for (char line[4200]; fgets(line, sizeof line, file);) {
        if (sscanf(line, "%zx-%zx", &start, &end) == 2) {
            is_model = strstr(line, strrchr(model_path, '/'));
            address = is_model ? start : address, address_space_kib += (end - start) >> 10;
        } else if (is_model && sscanf(line, "Rss: %zu", &value) == 1) {
            resident_kib += value;
        }
    }
    fclose(file);
    address_space_kib -= mallinfo2().fordblks >> 10;
    printf("%llu %zu %zu %zu %d\n", (unsigned long long) hash, address, resident_kib, address_space_kib, refused_mmap_count);
    fflush(stdout);
}

// Decodes a prompt and `decode_count` tokens, and frees `context`. Returns the FNV-1a hash of the logits.
static uint64_t hash_logits(struct llama_context *context) {
    const int vocabulary_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_token tokens[PROMPT_LENGTH];
    uint64_t hash = 0xcbf29ce484222325u;
    for (int step = 0; step <= decode_count; step++) {
        for (int i = 0; i < PROMPT_LENGTH; i++) tokens[i] = step + i * (vocabulary_size / PROMPT_LENGTH);
        GGML_ASSERT(llama_decode(context, llama_batch_get_one(tokens, step ? 1 : PROMPT_LENGTH)) == 0);
        const uint8_t *bytes = (const uint8_t *) llama_get_logits_ith(context, -1);
        for (int i = 0; i < 4 * vocabulary_size; i++) hash = (hash ^ bytes[i]) * 0x100000001b3u;
    }
    llama_free(context);
    return hash;
}

static void *run_concurrently(void *hash) {
    struct llama_context *context = create_context(1);
    pthread_barrier_wait(&start_barrier);
    *(uint64_t *) hash = hash_logits(context);
    return NULL;
}

// Uses one thread, since OpenMP's pool does not survive a fork.
static void run_in_child(void) {
    const pid_t child = fork();
    if (child == 0) print_run(hash_logits(create_context(1))), llama_model_free(model), exit(0);
    int status;
    GGML_ASSERT(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv) {
    GGML_ASSERT(argc >= 3);
    llama_log_set(log_errors, NULL);
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(HOST_DIRECTORY);
    llama_backend_init();
    load_model(argv[2]);
    if (!strcmp(argv[1], "reload")) {
        for (int index = 1; index <= LOAD_COUNT; index++) {
            print_run(hash_logits(create_context(2)));
            llama_model_free(model);
            load_model(argv[2 + index % (argc - 2)]);
        }
    } else if (!strcmp(argv[1], "concurrent")) {
        pthread_t threads[2];
        uint64_t hashes[2];
        pthread_barrier_init(&start_barrier, NULL, 2);
        for (int i = 0; i < 2; i++) GGML_ASSERT(pthread_create(&threads[i], NULL, run_concurrently, &hashes[i]) == 0);
        for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
        for (int i = 0; i < 2; i++) print_run(hashes[i]);
    } else if (!strcmp(argv[1], "fork")) {
        for (int i = 0; i < 2; i++) run_in_child(), print_run(hash_logits(create_context(1)));
    } else if (!strcmp(argv[1], "fail")) {
        struct llama_context *context = create_context(2);
        allowed_mmap_count = atoi(argv[3]), decode_count = 40;
        print_run(hash_logits(context));
    } else {
        GGML_ASSERT(!strcmp(argv[1], "abort"));
        struct llama_context *context = create_context(2);
        llama_set_abort_callback(context, request_abort, NULL);
        GGML_ASSERT(llama_decode(context, llama_batch_get_one(&(llama_token) {1}, 1)) == 2);
        llama_free(context);
        print_run(0);
        print_run(hash_logits(create_context(2)));
    }
    llama_model_free(model);
    return 0;
}
