/* The input is one message to a real daemon, whose session is 0. It must get one whole reply. */
#include "fuzz/fuzz.h"
#include "service/internal.h"
#include "transport/internal.h"
#include "unit/toy_experts.h"

#include <stdlib.h>

typedef struct {
    channel base;
    slice request;
    uint64_t limit_bytes;
    uint32_t reply_count;
} script;

static bool check_reply(channel *c, const slice *parts, size_t part_count, error *err) {
    script *s = (script *)c;
    uint64_t size;
    CHECK_OK(message_measure(parts, part_count, s->limit_bytes, &size, err), *err);
    uint8_t *reply = malloc(size);
    CHECK(reply);
    message_gather(reply, parts, part_count);
    wire_header header;
    bool is_sound = wire_read_header((slice){(const char *)reply, size}, &header, &(slice){0}, err);
    CHECK_OK(is_sound || wire_is_other_version(&header), *err); /* a refusal is in the request's version */
    free(reply);
    s->reply_count++;
    return true;
}

static bool give_request(channel *c, slice *message, uint64_t deadline_ns, error *err) {
    (void)deadline_ns;
    const script *s = (const script *)c;
    *message = s->request;
    return !s->reply_count || error_closed(err);
}

static service *open_daemon(void) {
    static toy_experts toy;
    setenv("XDG_STATE_HOME", test_temporary_path("state"), 1);
    toy = toy_experts_create(1);
    error err;
    service *s =
        service_open(&(service_config){toy.catalog, .thread_count = 1, .experts = {0, TOY_LAYERS - 1, GIB}}, &err);
    CHECK_OK(s, err);
    while (!store_is_loaded(s->experts)) CHECK_OK(service_await_loading(s, &(uint64_t){0}, &err), err);
    s->session = 0;
    return s;
}

void fuzz_one(slice input) {
    static const channel_ops ops = {.send = check_reply, .receive = give_request};
    static service *experts;
    if (!experts) experts = open_daemon();
    script s = {{.ops = &ops, .experts_fd = -1}, input, wire_message_limit(experts->catalog)};
    if (input.size > s.limit_bytes) return; /* no transport delivers it */
    serve_connection(&(connection){experts, &s.base});
    CHECK_EQ(s.reply_count, 1);
}
