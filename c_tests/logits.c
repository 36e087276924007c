// Runs a model in llama.cpp or ik_llama.cpp. For each round it prints prompt and decode tokens per second, then resident
// and peak memory in MiB, which are 0 on a system without /proc.
//
//   logits MODEL [NAME=VALUE...]
//
//   prompt=64 decode=8   the numbers of tokens to time
//   depth=0              the number of tokens that are already in the context
//   out=FILE             receives the first sequence's logits
//   all=1                computes logits for every prompt token
//   text=FILE            the input for a model with a tokenizer; otherwise the tokens are random
//   batch=512            the maximum number of tokens in one graph
//   step=1               the number of tokens in each decode step
//   draft=0              the number of draft tokens that follow them in the same batch, as in speculative decoding
//   accept=DRAFT         how many of those are accepted; `cycle` gives 0, 1, ... DRAFT in turn. The others are wrong
//                        tokens, which are rolled back and count neither in the rate nor in `out`
//   snapshots=DRAFT      llama.cpp's n_rs_seq, the number of recurrent states kept for rollback
//   sequences=1          the number of sequences decoded together, each in its own stream
//   threads=2 cache=f16 flash=1 lora=FILE
//   backends=DIRECTORY   where ggml loads backends from; if empty, beside the program
//   slice=N              an evaluation callback splits the graph after every Nth node
//   abort=N              the abort callback stops an initial prompt at its Nth call
//   warmup=1             decodes two tokens first
//   load=MODE            llama.cpp's load mode, such as `none` or `mmap+mlock`
//   gpu_layers=N         the number of layers on a GPU or an RPC server
//   cpu_moe=0            keeps the experts on the CPU
//   offload=1            lets a GPU compute large batches for weights that are on the CPU
//   rpc=HOST:PORT        an RPC server to use as a device
//   state=FILE           holds the context at `depth`, and is written if it is empty
//   rounds=1             repeats the timing; 0 runs one round for each line on standard input
#define _GNU_SOURCE
#include "random.h"

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef ATTACH
#include <ternel.h>
#endif

// The tokens at positions `start` to `start + count - 1` of each sequence. The last `rejected_count` are wrong drafts.
typedef struct {
    int start, count, rejected_count;
    bool has_all_logits;
} TokenRange;

static char **options;

static const char *get_text_option(const char *name, const char *default_value) {
    const size_t length = strlen(name);
    const char *value = default_value;
    for (char **option = options; *option; option++)
        if (!strncmp(*option, name, length) && (*option)[length] == '=') value = *option + length + 1;
    return value;
}

static int get_int_option(const char *name, int default_value) {
    return get_text_option(name, NULL) ? atoi(get_text_option(name, NULL)) : default_value;
}

static void exit_unless(int condition, const char *message, const char *detail) {
    if (condition) return;
    fprintf(stderr, "logits: %s%s\n", message, detail);
    exit(1);
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void) unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static bool decrement_to_zero(void *counter) { return --*(int *) counter == 0; }

// Returns a field of /proc/self/status in MiB. `pattern` scans its value in KiB.
static double read_memory_status(const char *pattern) {
    FILE *file = fopen("/proc/self/status", "r");
    double kibibytes = 0;
    for (char line[256]; file && fgets(line, sizeof line, file);) sscanf(line, pattern, &kibibytes);
    if (file) fclose(file);
    return kibibytes / 1024;
}

#ifdef IK
static struct llama_context *create_context(const char *path, struct llama_context_params params) {
    struct llama_model_params model_params = llama_model_default_params();
    model_params.repack_tensors = model_params.flash_attn = params.flash_attn = true, model_params.use_mmap = false;
    struct llama_model *model = llama_model_load_from_file(path, model_params);
    exit_unless(model != NULL, "cannot load ", path);
    return llama_init_from_model(model, params);
}

#define clear_context llama_kv_cache_clear
#else
static bool should_split_after(struct ggml_tensor *node, bool is_query, void *node_count) {
    (void) node;
    return !is_query || ++*(int *) node_count % get_int_option("slice", 1) == 0;
}

static struct llama_model *load_model(const char *path) {
    static struct llama_model_tensor_buft_override overrides[2];
    struct llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = get_int_option("gpu_layers", params.n_gpu_layers);
    if (get_int_option("cpu_moe", 0)) {
        overrides[0] = (struct llama_model_tensor_buft_override) {"_exps", ggml_backend_cpu_buffer_type()};
        params.tensor_buft_overrides = overrides;
    }
    if (get_text_option("load", NULL)) {
#ifdef HAS_LOAD_MODE
        params.load_mode = llama_load_mode_from_str(get_text_option("load", NULL));
#else
        exit_unless(false, "`load` is unavailable, since this host's llama.h has no load_mode", "");
#endif
    }
    if (get_text_option("rpc", NULL)) {
        ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
        exit_unless(rpc != NULL, "this host has no RPC backend", "");
        ggml_backend_reg_t (*add_server)(const char *) = ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server");
        ggml_backend_register(add_server(get_text_option("rpc", NULL)));
    }
    return llama_model_load_from_file(path, params);
}

static struct llama_context *create_context(const char *path, struct llama_context_params params) {
    static int node_count;
    const char *directory = get_text_option("backends", HOST_DIRECTORY);
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(*directory ? directory : NULL);
    llama_backend_init();
#ifdef ATTACH
    exit_unless(ternel_attach() == 1, "ternel_attach failed", "");
#endif
    struct llama_model *model = load_model(path);
    exit_unless(model != NULL, "cannot load ", path);
    params.op_offload = get_int_option("offload", 1);
    params.flash_attn_type = get_int_option("flash", 1) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
#ifdef HAS_ROLLBACK
    params.n_rs_seq = (uint32_t) get_int_option("snapshots", get_int_option("draft", 0));
#endif
    if (get_int_option("slice", 0)) params.cb_eval = should_split_after, params.cb_eval_user_data = &node_count;
    struct llama_context *context = llama_init_from_model(model, params);
    const char *lora_path = get_text_option("lora", NULL);
    if (context && lora_path) {
        struct llama_adapter_lora *adapter = llama_adapter_lora_init(model, lora_path);
        exit_unless(adapter && llama_set_adapters_lora(context, &adapter, 1, &(float) {1}) == 0, "cannot apply the adapter ", lora_path);
    }
    return context;
}

static void clear_context(struct llama_context *context) { llama_memory_clear(llama_get_memory(context), true); }
#endif

// Removes the tokens of a sequence from `position` on.
static void roll_back(struct llama_context *context, int sequence, int position) {
#ifdef HAS_ROLLBACK
    exit_unless(llama_memory_seq_rm(llama_get_memory(context), sequence, position, -1), "the host cannot roll back the draft", "");
#else
    (void) context, (void) sequence, (void) position;
    exit_unless(false, "drafts cannot be rejected, since this host's llama.h has no n_rs_seq", "");
#endif
}

// Returns the seconds that decoding and rollback took, or -1 if the abort callback stopped it.
static double decode_tokens(struct llama_context *context, const llama_token *tokens, TokenRange range, FILE *output) {
    const int sequence_count = get_int_option("sequences", 1), accepted_count = range.count - range.rejected_count;
    const int vocabulary_size = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    struct llama_batch batch = llama_batch_init(range.count * sequence_count, 0, 1);
    batch.n_tokens = range.count * sequence_count;
    for (int i = 0; i < batch.n_tokens; i++) {
        const int sequence = i / range.count, index = i % range.count, position = range.start + index;
        batch.token[i] = index < accepted_count ? tokens[position + sequence] : (31 * position + 7) % vocabulary_size;
        batch.pos[i] = position, batch.logits[i] = range.has_all_logits || index + 1 == range.count;
        batch.n_seq_id[i] = 1, batch.seq_id[i][0] = sequence;
    }
    const int64_t start_time = ggml_time_us();
    const int status = llama_decode(context, batch);
    llama_synchronize(context);
    exit_unless(status == 0 || status == 2, "llama_decode failed", "");
    for (int sequence = 0; sequence < sequence_count && range.rejected_count; sequence++)
        roll_back(context, sequence, range.start + accepted_count);
    const double seconds = (double) (ggml_time_us() - start_time) / 1e6;
    for (int i = 0; i < accepted_count && output && status == 0; i++)
        if (batch.logits[i])
            exit_unless(fwrite(llama_get_logits_ith(context, i), 4 * (size_t) vocabulary_size, 1, output) == 1, "cannot write the logits", "");
    llama_batch_free(batch);
    return status == 0 ? seconds : -1;
}

// Decodes positions `start` to `end - 1` in steps, each followed by its draft. Returns the seconds that it took.
static double decode_steps(struct llama_context *context, const llama_token *tokens, int start, int end, FILE *output) {
    const int step_size = get_int_option("step", 1), draft_count = get_int_option("draft", 0);
    const bool is_cyclic = !strcmp(get_text_option("accept", ""), "cycle");
    double seconds = 0;
    for (int position = start, step = 0; position + step_size <= end; step++) {
        int accepted_count = is_cyclic ? step % (draft_count + 1) : get_int_option("accept", draft_count);
        exit_unless(accepted_count >= 0 && accepted_count <= draft_count, "`accept` must be between 0 and `draft`", "");
        const int rejected_count = draft_count - accepted_count;
        // The last draft is shortened, so that it ends at `end`.
        if (accepted_count > end - position - step_size) accepted_count = end - position - step_size;
        const TokenRange range = {position, step_size + accepted_count + rejected_count, rejected_count, true};
        seconds += decode_tokens(context, tokens, range, output);
        position += step_size + accepted_count;
    }
    return seconds;
}

static llama_token *create_tokens(const struct llama_vocab *vocab, int count) {
    static char text[1 << 15];
    llama_token *tokens = calloc((size_t) count + sizeof text + 2, sizeof *tokens);
    uint64_t rng = 1;
    for (int i = 0; i < count; i++) tokens[i] = (llama_token) draw_below(&rng, (size_t) llama_vocab_n_tokens(vocab));
#ifndef IK
    const char *path = get_text_option("text", NULL);
    if (path && llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE) {
        FILE *file = fopen(path, "r");
        exit_unless(file != NULL, "cannot open ", path);
        const int length = (int) fread(text, 1, sizeof text, file);
        exit_unless(llama_tokenize(vocab, text, length, tokens, sizeof text + 2, true, false) >= count, "too few tokens in ", path);
    }
#endif
    return tokens;
}

// Brings the context to `depth` tokens, through the `state` file if there is one.
static void fill_context(struct llama_context *context, const llama_token *tokens, int depth) {
    const char *path = get_text_option("state", "");
    FILE *file = fopen(path, "rb");
    if (file && fgetc(file) != EOF) {
        exit_unless(llama_state_load_file(context, path, NULL, 0, &(size_t) {0}), "cannot load the state from ", path);
    } else {
        decode_tokens(context, tokens, (TokenRange) {.count = depth}, NULL);
        exit_unless(!file || llama_state_save_file(context, path, tokens, 0), "cannot save the state to ", path);
    }
    if (file) fclose(file);
}

static enum ggml_type parse_cache_type(const char *name) {
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++)
        if (ggml_type_name(type) && !strcmp(ggml_type_name(type), name)) return type;
    exit_unless(false, "unknown cache type ", name);
    return GGML_TYPE_COUNT;
}

int main(int argc, char **argv) {
    exit_unless(argc > 1, "usage: logits MODEL [NAME=VALUE...]", "");
    options = argv + 2;
    const int depth = get_int_option("depth", 0), prompt_count = get_int_option("prompt", 64), decode_count = get_int_option("decode", 8);
    const int sequence_count = get_int_option("sequences", 1), round_count = get_int_option("rounds", 1);
    const int end = depth + prompt_count + decode_count;
    llama_log_set(log_errors, NULL);
    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = (uint32_t) sequence_count;
    params.n_batch = params.n_ctx = (uint32_t) ((end + get_int_option("draft", 0) + 255) / 256 * 256 * sequence_count);
    params.n_ubatch = (uint32_t) get_int_option("batch", 512);
    params.n_threads = params.n_threads_batch = get_int_option("threads", 2);
    params.type_k = params.type_v = parse_cache_type(get_text_option("cache", "f16"));
    struct llama_context *context = create_context(argv[1], params);
    exit_unless(context != NULL, "cannot create a context", "");
    const char *output_path = get_text_option("out", NULL);
    FILE *output = output_path ? fopen(output_path, "wb") : NULL;
    exit_unless(output || !output_path, "cannot open ", output_path);
    const llama_token *tokens = create_tokens(llama_model_get_vocab(llama_get_model(context)), end + sequence_count);

    // A warm-up, as llama.cpp's programs have, which also reads the model into memory.
    if (get_int_option("warmup", 1)) decode_tokens(context, tokens, (TokenRange) {.count = 2}, NULL);
    clear_context(context);
    int calls_until_abort = get_int_option("abort", 0);
    if (calls_until_abort) {
        llama_set_abort_callback(context, decrement_to_zero, &calls_until_abort);
        exit_unless(decode_tokens(context, tokens, (TokenRange) {.count = prompt_count}, NULL) < 0, "the abort callback was ignored", "");
        clear_context(context);
    }
    if (depth) fill_context(context, tokens, depth);
    uint8_t *state = depth ? malloc(llama_state_get_size(context)) : NULL;
    const size_t state_bytes = depth ? llama_state_get_data(context, state, llama_state_get_size(context)) : 0;
    for (int round = 0; round_count ? round < round_count : getchar() == '\n'; round++) {
        if (round) clear_context(context);
        if (round && depth) llama_state_set_data(context, state, state_bytes);
        const double prompt_seconds = decode_tokens(context, tokens, (TokenRange) {depth, prompt_count, 0, get_int_option("all", 0)}, output);
        const double decode_seconds = decode_steps(context, tokens, depth + prompt_count, end, output);
        printf("%f %f %.1f %.1f\n", sequence_count * prompt_count / prompt_seconds, sequence_count * decode_count / decode_seconds,
               read_memory_status("VmRSS: %lf"), read_memory_status("VmHWM: %lf"));
        fflush(stdout);
    }
    llama_free(context);
    return output ? fclose(output) : 0;
}
