/* Opens the file of a draft head, and checks that its blocks may follow the model's. */
#include "catalog/internal.h"

#include <string.h>

static bool check_belongs(const gguf *head, const catalog *model, slice architecture, error *err) {
    int64_t blocks, drafts, experts, width;
    if (!catalog_read_count(head, architecture, "block_count", MOST_LAYERS, &blocks, err) ||
        !catalog_read_count(head, architecture, "nextn_predict_layers", blocks, &drafts, err) ||
        !catalog_read_count(head, architecture, "expert_count", MOST_EXPERTS, &experts, err) ||
        !catalog_read_count(head, architecture, "embedding_length", MOST_WIDTH, &width, err)) {
        return false;
    }
    bool is_whole = !drafts;
    for (uint32_t layer = 0; layer < blocks - drafts; layer++) is_whole |= catalog_has_layer(head, layer);
    if (is_whole) return error_set(err, "this is a model, and not a draft head alone; no whole model can draft");
    if (model->block_count > model->body_layer_count) return error_set(err, "the model has a draft head of its own");
    if (blocks - drafts == model->layer_count && width == model->width && experts == model->expert_count) return true;
    return error_set(err,
                     "this is the head of a model of %" PRId64 " layers, %" PRId64 " wide, with %" PRId64
                     " experts, and this one has %u, %u and %u",
                     blocks - drafts, width, experts, model->layer_count, model->width, model->expert_count);
}

bool catalog_open_head(gguf *file, const char *path, gguf **separate, error *err) {
    *separate = NULL;
    gguf *head = gguf_open(path, err);
    if (!head) return false;
    slice architecture = {0}, wanted = {0};
    gguf_string(gguf_find_key(head, "general.architecture"), &architecture);
    gguf_string(gguf_find_key(file, "general.architecture"), &wanted);
    if (!wanted.size || architecture.size != wanted.size || memcmp(architecture.data, wanted.data, wanted.size) != 0) {
        *separate = head;
        return true;
    }
    catalog *model = catalog_create(file, err);
    bool ok = model && (check_belongs(head, model, architecture, err) || error_prefix(err, "%s", path));
    catalog_destroy(model);
    ok = ok && (gguf_attach(file, head, err) || error_prefix(err, "%s", path));
    gguf_close(head);
    return ok;
}
