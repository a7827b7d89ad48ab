/* The few functions in use are declared here, with every structure opaque, so that this builds without llama.cpp. */
#include "ggml/ggml.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TYPE_F32 = 0, TYPE_I32 = 26, MOST_REQUESTS = 256 };

typedef struct {
    size_t bytes;
    void *memory;
    bool no_alloc;
} context_settings;

/* X(result, NAME, parameters), for the function ggml_NAME. */
#define FUNCTIONS(X)                                                                                                   \
    X(void *, init, (context_settings))                                                                                \
    X(void, free, (void *))                                                                                            \
    X(void *, new_tensor_3d, (void *, int, int64_t, int64_t, int64_t))                                                 \
    X(size_t, nbytes, (const void *))                                                                                  \
    X(void *, get_data, (const void *))                                                                                \
    X(void *, mul_mat_id, (void *, void *, void *, void *))                                                            \
    X(void *, swiglu_split, (void *, void *, void *))                                                                  \
    X(void *, new_graph, (void *))                                                                                     \
    X(void, build_forward_expand, (void *, void *))                                                                    \
    X(void *, backend_cpu_init, (void))                                                                                \
    X(void *, backend_cpu_reg, (void))                                                                                 \
    X(void, backend_cpu_set_n_threads, (void *, int))                                                                  \
    X(void *, backend_cpu_buffer_from_ptr, (void *, size_t))                                                           \
    X(void *, backend_get_device, (void *))                                                                            \
    X(void *, backend_reg_get_proc_address, (void *, const char *))                                                    \
    X(const char *, backend_buft_name, (void *))                                                                       \
    X(void *, backend_buft_alloc_buffer, (void *, size_t))                                                             \
    X(void *, backend_buffer_get_base, (void *))                                                                       \
    X(void, backend_buffer_free, (void *))                                                                             \
    X(void *, backend_alloc_ctx_tensors, (void *, void *))                                                             \
    X(int, backend_tensor_alloc, (void *, void *, void *))                                                             \
    X(void, backend_tensor_set, (void *, const void *, size_t, size_t))                                                \
    X(bool, backend_supports_op, (void *, const void *))                                                               \
    X(int, backend_graph_compute, (void *, void *))                                                                    \
    X(void, backend_free, (void *))                                                                                    \
    X(void, log_set, (void (*)(int, const char *, void *), void *))

struct their_library {
#define MEMBER(result, name, parameters) result(*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
    FUNCTIONS(MEMBER)
    void *backend, *repacking_type;
};

struct their_graph {
    const their_library *library;
    void *context, *graph, *last_result;
    void *buffers[4]; /* of gate, up and down, and then of all other tensors */
};

static void drop_message(int level, const char *text, void *argument) {
    (void)level, (void)text, (void)argument;
}

static void *find_repacking_type(const their_library *l) {
    void **(*list)(void *) = l->backend_reg_get_proc_address(l->backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts");
    for (void **type = list ? list(l->backend_get_device(l->backend)) : NULL; type && *type; type++) {
        if (strcmp(l->backend_buft_name(*type), "CPU_REPACK") == 0) return *type;
    }
    return NULL;
}

static bool load_functions(their_library *l, void *handle) {
#define LOAD(result, name, parameters)                                                                                 \
    l->name = dlsym(handle, "ggml_" #name);                                                                            \
    if (!l->name) return false;
    FUNCTIONS(LOAD)
    return true;
}

/* The library stays loaded, since OpenMP's threads outlive it. */
their_library *their_library_open(const char *folder, uint32_t thread_count, error *err) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/libggml-cpu.so", folder);
    their_library *l = alloc_zeroed(sizeof *l, err);
    if (!l) return NULL;
    void *handle = dlopen(path, RTLD_NOW);
    if (!handle || !load_functions(l, handle)) {
        error_set(err, "%s", dlerror());
        free(l);
        return NULL;
    }
    l->log_set(drop_message, NULL);
    l->backend = l->backend_cpu_init();
    l->backend_cpu_set_n_threads(l->backend, (int)thread_count);
    l->repacking_type = find_repacking_type(l);
    return l;
}

void their_library_close(their_library *l) {
    if (l) l->backend_free(l->backend);
    free(l);
}

/* A repacked copy is used only where ggml says that it can multiply it, which llama.cpp also asks before it loads a
 * tensor. */
static void *add_matrix(their_graph *g, const expert_requests *r, int part, bool repacks) {
    const their_library *l = g->library;
    int64_t columns = part < 2 ? r->width : r->ffn_width, rows = part < 2 ? r->ffn_width : r->width;
    void *data = (void *)r->matrices[part];
    void **storage = &g->buffers[part];
    void *m = l->new_tensor_3d(g->context, (int)r->format, columns, rows, (int64_t)r->top_k * r->request_count);
    size_t bytes = l->nbytes(m);
    *storage =
        repacks ? l->backend_buft_alloc_buffer(l->repacking_type, bytes) : l->backend_cpu_buffer_from_ptr(data, bytes);
    if (!*storage || l->backend_tensor_alloc(*storage, m, l->backend_buffer_get_base(*storage)) != 0) return NULL;
    if (!repacks) return m;

    void *in = l->new_tensor_3d(g->context, TYPE_F32, columns, 1, 1);
    void *ids = l->new_tensor_3d(g->context, TYPE_I32, 1, 1, 1);
    if (l->backend_supports_op(l->backend, l->mul_mat_id(g->context, m, in, ids))) {
        l->backend_tensor_set(m, data, 0, bytes);
        return m;
    }
    l->backend_buffer_free(*storage);
    return add_matrix(g, r, part, false);
}

static bool build(their_graph *g, const expert_requests *r, bool repacks) {
    const their_library *l = g->library;
    void *c = g->context, *m[3], *ids[MOST_REQUESTS];
    if (!c || r->request_count > MOST_REQUESTS) return false;
    for (int part = 0; part < 3; part++) {
        m[part] = add_matrix(g, r, part, repacks && l->repacking_type);
        if (!m[part]) return false;
    }
    void *in = l->new_tensor_3d(c, TYPE_F32, r->width, 1, r->token_count);
    g->graph = l->new_graph(c);
    for (uint32_t i = 0; i < r->request_count; i++) {
        ids[i] = l->new_tensor_3d(c, TYPE_I32, r->top_k, r->token_count, 1);
        void *inner = l->swiglu_split(c, l->mul_mat_id(c, m[0], in, ids[i]), l->mul_mat_id(c, m[1], in, ids[i]));
        g->last_result = l->mul_mat_id(c, m[2], inner, ids[i]);
        l->build_forward_expand(g->graph, g->last_result);
    }
    g->buffers[3] = l->backend_alloc_ctx_tensors(c, l->backend);
    if (!g->buffers[3]) return false;

    l->backend_tensor_set(in, r->inputs, 0, l->nbytes(in));
    for (uint32_t i = 0; i < r->request_count; i++) {
        uint32_t *chosen = l->get_data(ids[i]);
        for (uint32_t use = 0; use < r->top_k * r->token_count; use++) chosen[use] = i * r->top_k + use % r->top_k;
    }
    return true;
}

their_graph *their_graph_create(const their_library *l, const expert_requests *r, bool repacks, error *err) {
    their_graph *g = alloc_zeroed(sizeof *g, err);
    if (!g) return NULL;
    g->library = l;
    g->context = l->init((context_settings){.bytes = 4 * MIB, .no_alloc = true});
    if (build(g, r, repacks)) return g;
    error_set(err, "ggml has no room for a graph of %u requests", r->request_count);
    their_graph_destroy(g);
    return NULL;
}

void their_graph_destroy(their_graph *g) {
    if (!g) return;
    for (size_t i = 0; i < COUNT_OF(g->buffers); i++) g->library->backend_buffer_free(g->buffers[i]);
    g->library->free(g->context);
    free(g);
}

bool their_graph_run(their_graph *g, error *err) {
    int status = g->library->backend_graph_compute(g->library->backend, g->graph);
    return status == 0 || error_set(err, "ggml failed with status %d", status);
}

const float *their_graph_results(const their_graph *g) {
    return g->library->get_data(g->last_result);
}
