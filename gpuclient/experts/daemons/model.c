/* A model that is read from the daemon. */
#include "experts/daemons/internal.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct {
    gguf_source base;
    remote_config config;
    buffer endpoint;
    shared_key key;
    progress bar;
    pthread_mutex_t read_lock;
    pthread_mutex_t link_lock; /* over changes to the link, against an interrupt */
    remote *link;              /* NULL after a failure */
    bool is_interrupted;
} model_source;

static void set_link(model_source *m, remote *link) {
    pthread_mutex_lock(&m->link_lock);
    remote_close(m->link);
    m->link = link;
    if (link && m->is_interrupted) remote_interrupt(link);
    pthread_mutex_unlock(&m->link_lock);
}

static bool open_link(model_source *m, error *err) {
    set_link(m, remote_open(&m->config, err));
    if (!m->link) return false;
    if (!remote_identify(m->link, err)) {
        set_link(m, NULL);
        return false;
    }
    m->config.model = remote_marks(m->link);
    return true;
}

static bool read_header(gguf_source *base, uint32_t shard, uint64_t bytes, void *to, error *err) {
    model_source *m = (model_source *)base;
    wire_range range = {.index = shard, .bytes = bytes};
    return receive_range(m->link, WIRE_HEADER, range, to, m->config.is_quiet ? NULL : &m->bar, err);
}

/* A range of a tensor; or with `rows`, that list of its rows, which take range.bytes together. */
typedef struct {
    wire_range range;
    const uint64_t *rows;
    uint32_t row_count;
} tensor_part;

static bool receive_part(remote *r, tensor_part part, void *to, error *err) {
    if (!part.rows) return receive_range(r, WIRE_TENSOR, part.range, to, NULL, err);
    uint32_t head[] = {part.range.index, part.row_count}; /* the start of a wire_rows */
    slice rows = {(const char *)part.rows, part.row_count * sizeof *part.rows};
    return send_request(r, WIRE_ROWS, WIRE_BYTES(head), &rows, 1, part.range.bytes, err) &&
           receive_reply(r, WIRE_ROWS, to, &(slice){0}, err);
}

static bool try_read(model_source *m, tensor_part part, void *to, error *err) {
    if (!m->link && !open_link(m, err)) return false;
    if (receive_part(m->link, part, to, err)) return true;
    set_link(m, NULL);
    return false;
}

/* An old link that fails at once belonged to an earlier daemon, so a new one is tried. A silent daemon is not waited
 * for twice. */
static bool read_part(model_source *m, tensor_part part, void *to, error *err) {
    pthread_mutex_lock(&m->read_lock);
    bool had_link = m->link != NULL;
    uint64_t deadline_ns = clock_now_ns() + m->config.timeout_ns / 4;
    bool ok = try_read(m, part, to, err);
    if (!ok && had_link && clock_now_ns() < deadline_ns) ok = try_read(m, part, to, err);
    pthread_mutex_unlock(&m->read_lock);
    return ok;
}

static bool read_tensor(gguf_source *base, uint32_t tensor, uint64_t offset, uint64_t bytes, void *to, error *err) {
    tensor_part part = {.range = {.index = tensor, .offset = offset, .bytes = bytes}};
    return read_part((model_source *)base, part, to, err);
}

static bool read_rows(gguf_source *base, uint32_t tensor, const uint64_t *rows, uint32_t count, uint64_t row_bytes,
                      void *to, error *err) {
    tensor_part part = {.range = {.index = tensor, .bytes = count * row_bytes}, .rows = rows, .row_count = count};
    return read_part((model_source *)base, part, to, err);
}

static void close_source(gguf_source *base) {
    model_source *m = (model_source *)base;
    remote_close(m->link);
    pthread_mutex_destroy(&m->read_lock);
    pthread_mutex_destroy(&m->link_lock);
    buffer_free(&m->endpoint);
    free(m);
}

static bool list_shards(remote *r, gguf_shard_size *sizes, uint32_t *count, error *path, error *err) {
    wire_model model;
    slice rest;
    if (!send_request(r, WIRE_MODEL, (slice){0}, NULL, 0, sizeof model, err) ||
        !receive_reply(r, WIRE_MODEL, &model, &rest, err)) {
        return false;
    }
    if (model.shard_count > MOST_SHARDS) {
        return remote_fail_with(r, err, "its model has more than the limit of %d shards", MOST_SHARDS);
    }
    *count = (uint32_t)model.shard_count;
    if (!wire_read_fixed(&rest, sizes, *count * sizeof *sizes, err)) return remote_fail(r, err);
    error_set(path, "%.*s", (int)MIN(rest.size, sizeof *path), rest.data); /* which replaces control characters */
    return true;
}

gguf *remote_open_model(remote *r, error *err) {
    if (!remote_identify(r, err)) return NULL;
    model_source *m = alloc_zeroed(sizeof *m, err);
    if (!m) return NULL;
    m->base = (gguf_source){
        .read_header = read_header,
        .read_tensor = read_tensor,
        .read_rows = read_rows,
        .close = close_source,
    };
    pthread_mutex_init(&m->read_lock, NULL);
    pthread_mutex_init(&m->link_lock, NULL);
    buffer_printf(&m->endpoint, "%s", r->endpoint.data);
    if (r->config.key) m->key = *r->config.key;
    m->config = (remote_config){.endpoint = m->endpoint.data,
                                .timeout_ns = r->config.timeout_ns,
                                .key = r->config.key ? &m->key : NULL,
                                .model = r->config.model,
                                .is_quiet = r->config.is_quiet};

    gguf_shard_size sizes[MOST_SHARDS] = {0};
    uint32_t count = 0;
    error path;
    bool has_endpoint = !m->endpoint.failed || error_of_memory(err);
    if (!has_endpoint || !open_link(m, err) || !list_shards(m->link, sizes, &count, &path, err)) {
        close_source(&m->base);
        return NULL;
    }
    m->bar = progress_begin("receiving the header", 0);
    for (uint32_t i = 0; i < count; i++) m->bar.total_bytes += sizes[i].header_bytes;
    gguf *model = gguf_open_remote(&m->base, path.message, sizes, count, err);
    if (!model) error_prefix(err, "the model at %s", r->endpoint.data);
    return model;
}

void remote_set_model_digest(const gguf *model, uint64_t digest) {
    model_source *m = (model_source *)gguf_source_of(model);
    if (!m) return;
    pthread_mutex_lock(&m->read_lock);
    m->config.model.digest = digest;
    pthread_mutex_unlock(&m->read_lock);
}

void remote_interrupt_model(const gguf *model) {
    model_source *m = (model_source *)gguf_source_of(model);
    if (!m) return;
    pthread_mutex_lock(&m->link_lock);
    m->is_interrupted = true;
    if (m->link) remote_interrupt(m->link);
    pthread_mutex_unlock(&m->link_lock);
}
