/* logits MODEL THREADS PREFILL ID... [FLAG VALUE]...: the rows that `expert logits` writes, by llama.cpp, on standard
 * output. The flags are llama-server's for RoPE. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "load.h"

enum { FIRST_ID_ARGUMENT = 4 };

static bool write_rows(struct llama_context *context, llama_token *tokens, int token_count, int prefill) {
    size_t row_length = (size_t)vocabulary_size(context);
    for (int at = 0, step = prefill; at < token_count; at += step, step = 1) {
        if (llama_decode(context, llama_batch_get_one(tokens + at, step)) != 0) return false;
        if (fwrite(llama_get_logits_ith(context, -1), sizeof(float), row_length, stdout) != row_length) return false;
    }
    return true;
}

static bool set_rope(struct llama_context_params *params, const char *flag, const char *value) {
    const struct {
        const char *flag;
        float *field;
    } reals[] = {{"--rope-freq-base", &params->rope_freq_base},   {"--rope-freq-scale", &params->rope_freq_scale},
                 {"--yarn-ext-factor", &params->yarn_ext_factor}, {"--yarn-attn-factor", &params->yarn_attn_factor},
                 {"--yarn-beta-fast", &params->yarn_beta_fast},   {"--yarn-beta-slow", &params->yarn_beta_slow}};
    for (size_t i = 0; i < sizeof reals / sizeof *reals; i++) {
        if (strcmp(flag, reals[i].flag) != 0) continue;
        *reals[i].field = strtof(value, NULL);
        return true;
    }
    if (strcmp(flag, "--rope-scale") == 0) {
        params->rope_freq_scale = 1 / strtof(value, NULL);
    } else if (strcmp(flag, "--yarn-orig-ctx") == 0) {
        params->yarn_orig_ctx = (uint32_t)atoi(value);
    } else if (strcmp(flag, "--rope-scaling") == 0) {
        params->rope_scaling_type = strcmp(value, "yarn") == 0     ? LLAMA_ROPE_SCALING_TYPE_YARN
                                    : strcmp(value, "linear") == 0 ? LLAMA_ROPE_SCALING_TYPE_LINEAR
                                                                   : LLAMA_ROPE_SCALING_TYPE_NONE;
    } else {
        return false;
    }
    return true;
}

int main(int argc, char **argv) {
    int first_flag = FIRST_ID_ARGUMENT;
    while (first_flag < argc && argv[first_flag][0] != '-') first_flag++;
    int token_count = first_flag - FIRST_ID_ARGUMENT;
    int prefill = token_count > 0 ? atoi(argv[3]) : 0;
    if (prefill < 1 || prefill > token_count) {
        fputs("usage: logits MODEL THREADS PREFILL ID... [FLAG VALUE]...\n", stderr);
        return 2;
    }
    llama_token tokens[token_count];
    for (int i = 0; i < token_count; i++) tokens[i] = atoi(argv[FIRST_ID_ARGUMENT + i]);

    struct llama_context_params params = context_params(token_count, atoi(argv[2]));
    for (int i = first_flag; i < argc; i += 2) {
        if (i + 1 == argc || !set_rope(&params, argv[i], argv[i + 1])) return 2;
    }

    struct llama_model *model = load_on_cpu(argv[1]);
    if (!model) return 1;
    struct llama_context *context = llama_init_from_model(model, params);
    bool ok = context && write_rows(context, tokens, token_count, prefill);
    llama_free(context);
    llama_model_free(model);
    return ok ? 0 : 1;
}
