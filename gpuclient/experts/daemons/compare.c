/* Makes sure that the daemon has the weights that we mean. docs/internals/same-model.md has the design. */
#include "experts/daemons/internal.h"

#include "catalog/digest.h"

#include <unistd.h>

static bool has_own_file(const remote *r) {
    return r->config.catalog && !gguf_is_remote(r->config.catalog->file);
}

static bool refuse_model(remote *r, error *err) {
    const catalog *c = r->config.catalog;
    const char *other_cause = "";
    if (c && gguf_find_attached_key(c->file, "general.architecture")) {
        other_cause = ", or was not given the same -md";
    } else if (c && c->layer_count == c->body_layer_count && r->welcome.last_layer == c->layer_count) {
        other_cause = ", or was given an -md that this client lacks";
    }
    return remote_fail_with(r, err, "it holds another model than %s%s", c ? gguf_shard_path(c->file, 0) : "before",
                            other_cause);
}

static bool begin_digest(remote *r, error *err) {
    return send_request(r, WIRE_DIGEST, (slice){0}, NULL, 0, sizeof(wire_digest), err);
}

static bool end_digest(remote *r, wire_digest *theirs, error *err) {
    return receive_reply(r, WIRE_DIGEST, theirs, NULL, err);
}

static bool is_unfinished(const digester *own) {
    return own && !digester_result(own);
}

/* Both ends read their files at once, a turn at a time, until each has its digest. `own` may be NULL. */
static bool await_digests(remote *r, digester *own, wire_digest *theirs, error *err) {
    uint64_t left_bytes = theirs->left_bytes + (own ? digester_left_bytes(own) : 0);
    progress bar = progress_begin("hashing the model", left_bytes);
    stall_watch watch = {0};
    while (is_unfinished(own) || !theirs->digest) {
        bool is_reading = is_unfinished(own);
        uint64_t asked_ns = clock_now_ns(), their_bytes = theirs->left_bytes;
        if (!begin_digest(r, err)) return false;
        if (is_reading && !digester_advance(own, 0, err)) return remote_fail(r, err);
        if (!end_digest(r, theirs, err)) return false;
        if (!theirs->digest && !check_progress(r, &watch, theirs->left_bytes, asked_ns, err)) return false;
        if (!is_reading && !theirs->digest && theirs->left_bytes == their_bytes) usleep(LOADING_POLL_US);

        uint64_t now_left_bytes = MIN(theirs->left_bytes + (own ? digester_left_bytes(own) : 0), left_bytes);
        if (!r->config.is_quiet) progress_add(&bar, left_bytes - now_left_bytes);
        left_bytes = now_left_bytes;
    }
    return true;
}

/* For a daemon whose stamp we have not accepted before. */
static bool compare_files(remote *r, error *err) {
    model_marks *known = &r->config.model;
    uint64_t own_stamp = 0;
    if (has_own_file(r) && !catalog_stamp(r->config.catalog, &own_stamp, err) && !known->digest) return false;
    if (own_stamp && own_stamp == r->welcome.stamp) return true;
    if (!own_stamp && !known->digest) {
        return remote_fail_with(r, err, "it has come back with another file, which may hold another model");
    }

    wire_digest theirs;
    if (!begin_digest(r, err) || !end_digest(r, &theirs, err)) return false;
    if (own_stamp && own_stamp == theirs.stamp) return true; /* renamed since the daemon started, or the like */
    digester *own = NULL;
    if (!known->digest) {
        own = digester_create(r->config.catalog, known->fingerprint, NULL, err);
        if (!own) return false;
    }
    bool ok = await_digests(r, own, &theirs, err);
    if (own) known->digest = digester_result(own);
    digester_destroy(own);
    return ok && (theirs.digest == known->digest || refuse_model(r, err));
}

bool compare_layouts(remote *r, error *err) {
    const catalog *c = r->config.catalog;
    const wire_welcome *w = &r->welcome;
    model_marks *known = &r->config.model;
    if (c && !known->fingerprint && !catalog_fingerprint(c, &known->fingerprint, err)) return false;
    if (known->fingerprint && w->fingerprint != known->fingerprint) return refuse_model(r, err);
    known->fingerprint = w->fingerprint;
    if (!c) return true;
    bool has_our_layers = w->first_layer <= w->last_layer && w->last_layer < c->layer_count;
    if (has_our_layers && w->expert_bytes == catalog_layers_bytes(c, w->first_layer, w->last_layer)) return true;
    return remote_fail_with(r, err, "its layers are not those of %s", gguf_shard_path(c->file, 0));
}

bool compare_weights(remote *r, error *err) {
    model_marks *known = &r->config.model;
    bool takes_any = !has_own_file(r) && !known->stamp && !known->digest;
    bool is_accepted = known->stamp && known->stamp == r->welcome.stamp;
    if (!takes_any && !is_accepted && !compare_files(r, err)) return false;
    known->stamp = r->welcome.stamp;
    return true;
}

bool remote_check_model(remote *r, error *err) {
    wire_status status;
    if (!remote_status(r, &status, &(slice){0}, err)) return false;
    r->welcome = status.model;
    return compare_layouts(r, err) && compare_weights(r, err);
}

bool remote_learn_digest(remote *r, error *err) {
    wire_digest theirs;
    if (!begin_digest(r, err) || !end_digest(r, &theirs, err) || !await_digests(r, NULL, &theirs, err)) return false;
    r->config.model.digest = theirs.digest;
    return true;
}

model_marks remote_marks(const remote *r) {
    return r->config.model;
}

void remote_expect(remote *r, model_marks marks) {
    r->config.model = marks;
}
