/* The model's digest, for a client that has another file than the daemon's. The work is done in the requests that ask
 * for it, so none is done for a client that has left, and a stalled disk shows as a late reply. */
#include "service/internal.h"

static bool start_digester(service *s, error *err) {
    uint32_t counts[MOST_LAYERS];
    store_count_first_experts(s->experts, counts);
    s->digester = digester_create(s->catalog, s->fingerprint, counts, err);
    return s->digester != NULL;
}

/* With digest_lock held. The digester reads the rest of the file only after loading, so that the two do not compete for
 * the disk. */
static bool take_turn(service *s, uint64_t *digest, error *err) {
    if (!s->digester && !start_digester(s, err)) return false;
    if (store_is_loaded(s->experts) && !digester_advance(s->digester, store_digest_first_experts(s->experts), err)) {
        return false;
    }
    *digest = digester_result(s->digester);
    s->digest_left_bytes = digester_left_bytes(s->digester);
    return true;
}

bool advance_digest(service *s, wire_digest *state, error *err) {
    *state = (wire_digest){0};
    if (pthread_mutex_trylock(&s->digest_lock) == 0) { /* or else another client's request is working on it */
        bool ok = take_turn(s, &state->digest, err);
        pthread_mutex_unlock(&s->digest_lock);
        if (!ok) return false;
    }
    if (!catalog_stamp(s->catalog, &state->stamp, &(error){0})) state->stamp = 0;
    store_totals stored = store_report(s->experts);
    if (!state->digest) state->left_bytes = s->digest_left_bytes + stored.ram_bytes - stored.loaded_bytes;
    return true;
}
