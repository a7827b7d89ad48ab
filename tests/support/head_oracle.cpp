/* head_oracle MODEL HEAD|- PREFILL ROUNDS ID...: a draft head's logits by llama.cpp, on standard output.
 *
 * After the prompt's PREFILL ids come, for each step, its id and then the ROUNDS - 1 drafts that the later rounds start
 * from. There is a row of logits for each. It needs a llama.cpp of August 2026 or later, with its private headers. */
#include "llama-ext.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

using floats = std::vector<float>;

void require(bool ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "head_oracle: %s\n", what);
    exit(1);
}

llama_model *load(const char *path) {
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    params.load_mtp = true;
    llama_model *model = llama_model_load_from_file(path, params);
    require(model, path);
    return model;
}

llama_context *open_context(llama_model *model, llama_context *target) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = 256;
    params.n_threads = params.n_threads_batch = 1;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (target) params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    params.ctx_other = target;
    llama_context *context = llama_init_from_model(model, params);
    require(context, "no context");
    llama_set_embeddings_nextn(context, true, target != nullptr);
    return context;
}

/* Returns the hidden state that it leaves. The target is given none. */
floats decode(llama_context *context, llama_token token, llama_pos position, floats hidden) {
    llama_batch batch = llama_batch_get_one(&token, 1);
    batch.pos = &position;
    llama_pos sections[4] = {position, position, position, 0};
    if (!hidden.empty()) {
        batch.embd = hidden.data();
        batch.pos = sections;
    }
    require(llama_decode(context, batch) == 0, "decoding failed");
    const float *state = llama_get_embeddings_nextn_ith(context, 0);
    return floats(state, state + llama_model_n_embd_out(llama_get_model(context)));
}

} // namespace

int main(int argc, char **argv) {
    require(argc > 5, "give MODEL HEAD|- PREFILL ROUNDS ID...");
    int prompt_count = atoi(argv[3]), round_count = atoi(argv[4]);
    ggml_backend_load_all();
    llama_model *model = load(argv[1]);
    llama_context *target = open_context(model, nullptr);
    llama_context *head = open_context(strcmp(argv[2], "-") ? load(argv[2]) : model, target);
    bool shares_kv = llama_get_ctx_other(head) == target;
    size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    floats hidden(llama_model_n_embd_out(model));
    for (int at = 5, position = 0; at < argc; position++) {
        llama_token token = atoi(argv[at]);
        bool is_step = position >= prompt_count;
        floats guessed = hidden;
        for (int round = 0; round < (is_step ? round_count : !shares_kv); round++) {
            guessed = decode(head, atoi(argv[at + round]), shares_kv ? position : position + round, guessed);
            if (is_step) fwrite(llama_get_logits_ith(head, -1), sizeof(float), vocabulary, stdout);
        }
        if (!shares_kv) llama_memory_seq_rm(llama_get_memory(head), 0, position + 1, -1);
        hidden = decode(target, token, position, {});
        at += is_step ? round_count : 1;
    }
    return 0;
}
