/* clear_tokens MODEL COUNT EXPERTS_USED MARGIN: prints COUNT pseudo-random ids on which no router is near a tie.
 *
 * An id is kept if, in every layer, the last expert chosen leads the first one left out by MARGIN in the router's
 * logits. Otherwise the sequence is wound back and another id is drawn. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "load.h"

enum { MOST_DRAWS_PER_TOKEN = 1000 };

typedef struct {
    int experts_used;
    float least_margin; /* over the layers of the token being tried */
} watch;

/* How far one score leads another, in the router's logits. The scores are a softmax of those, or those themselves, or
 * else come from their sigmoid, whose slope is at most 1/4. */
static float lead(const struct ggml_tensor *scores, int32_t better, int32_t worse) {
    const float *score = scores->data;
    if (scores->op == GGML_OP_SOFT_MAX) return logf(score[better] / score[worse]);
    return (score[better] - score[worse]) * (scores->src[0]->op == GGML_OP_MUL_MAT ? 1.0f : 4.0f);
}

/* Without groups of experts, the only sort in these graphs ranks one token's experts. */
static bool watch_router(struct ggml_tensor *node, bool asking, void *data) {
    if (asking) return node->op == GGML_OP_ARGSORT;
    watch *w = data;
    const int32_t *ranked = node->data;
    if (w->experts_used < node->ne[0]) {
        float margin = lead(node->src[0], ranked[w->experts_used - 1], ranked[w->experts_used]);
        w->least_margin = fminf(w->least_margin, margin);
    }
    return true;
}

static bool append_clear_token(struct llama_context *context, watch *w, float margin, uint64_t *random) {
    size_t state_bytes = llama_state_seq_get_size(context, 0);
    uint8_t *state = malloc(state_bytes);
    if (!state) return false;
    llama_state_seq_get_data(context, state, state_bytes, 0);

    bool found = false;
    for (int draw = 0; draw < MOST_DRAWS_PER_TOKEN; draw++) {
        *random = *random * 6364136223846793005u + 1442695040888963407u;
        llama_token token = (llama_token)((*random >> 33) % (uint64_t)vocabulary_size(context));
        w->least_margin = INFINITY;
        if (llama_decode(context, llama_batch_get_one(&token, 1)) != 0) break;
        if ((found = w->least_margin >= margin)) {
            printf("%d\n", token);
            break;
        }
        llama_memory_clear(llama_get_memory(context), true);
        if (!llama_state_seq_set_data(context, state, state_bytes, 0)) break;
    }
    free(state);
    return found;
}

int main(int argc, char **argv) {
    if (argc != 5) {
        fputs("usage: clear_tokens MODEL COUNT EXPERTS_USED MARGIN\n", stderr);
        return 2;
    }
    int count = atoi(argv[2]);
    watch w = {.experts_used = atoi(argv[3])};
    struct llama_context_params params = context_params(count, 1);
    params.cb_eval = watch_router;
    params.cb_eval_user_data = &w;

    struct llama_model *model = load_on_cpu(argv[1]);
    if (!model) return 1;
    struct llama_context *context = llama_init_from_model(model, params);
    bool ok = context != NULL;
    uint64_t random = 1;
    for (int i = 0; ok && i < count; i++) ok = append_clear_token(context, &w, strtof(argv[4], NULL), &random);
    llama_free(context);
    llama_model_free(model);
    return ok ? 0 : 1;
}
