/* Private to this module. */
#pragma once

#include "experts/daemons/remote.h"

struct remote {
    remote_config config;
    buffer endpoint;
    channel *link;
    region experts;
    wire_welcome welcome;
    uint64_t session, sent_id, answered_id;
    uint64_t awaited_bytes[CHANNEL_DEPTH]; /* by id */
    uint64_t chunk_bytes;
    bool has_failed;
    error failure;
};

enum { LOADING_POLL_US = 10000 };

/* Start from all zeros. */
typedef struct {
    uint64_t figure, moved_ns;
} stall_watch;

/* Names the endpoint in `err`, makes the failure last, and returns false. */
bool remote_fail(remote *r, error *err);
/* Greets the daemon and checks its model, without waiting for it to load. */
bool remote_identify(remote *r, error *err);
/* Fails once a figure of the daemon's has stood still for the timeout. `asked_ns` is when it was asked for. */
bool check_progress(remote *r, stall_watch *watch, uint64_t figure, uint64_t asked_ns, error *err);

/* compare.c. Both go by the welcome. The first is quick, and the second may have to read both files. */
bool compare_layouts(remote *r, error *err);
bool compare_weights(remote *r, error *err);

/* The reply must have at least `reply_bytes`. */
bool send_request(remote *r, wire_kind kind, slice body, const slice *more, size_t more_count, uint64_t reply_bytes,
                  error *err);
/* Copies those bytes of the oldest request's reply to `out`, and leaves what follows in `rest`. Without `rest`
 * nothing may follow. */
bool receive_reply(remote *r, wire_kind kind, void *out, slice *rest, error *err);
/* Any range, in chunks. `bar` may be NULL. */
bool receive_range(remote *r, wire_kind kind, wire_range range, void *to, progress *bar, error *err);

/* Connects to `endpoint`, starting a daemon there when there is none. */
channel *connect_or_start(const remote_config *config, const char *endpoint, error *err);
