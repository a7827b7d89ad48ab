/* Sends an answer: whole, or as server-sent events. */
#include "server/api/generation.h"

#include <string.h>

#define HANG_UP_CHECK_NS (20 * NS_PER_MS)

void send_event(generation *g, const char *name, json_t *data) {
    if (name) buffer_printf(&g->out, "event: %s\n", name);
    buffer_printf(&g->out, "data: ");
    append_json(&g->out, data);
    buffer_printf(&g->out, "\n\n");
    g->event_count++;
}

void send_done(generation *g) {
    buffer_printf(&g->out, "data: [DONE]\n\n");
}

static void end_stream(generation *g) {
    g->is_over = true;
    if (g->finish) {
        g->api->end(g);
    } else if (g->exchange->refusal && g->api->fail) {
        g->api->fail(g);
    } else if (g->exchange->refusal) {
        send_event(g, NULL, describe_refusal(g->exchange));
    }
}

static void await_events(generation *g) {
    uint64_t ping_ns = g->exchange->config->ping_seconds * NS_PER_SECOND, start_ns = clock_now_ns();
    g->out.size = g->sent_bytes = 0;
    exchange_run_timeout(g->exchange, false);
    while (!g->out.size && !g->out.failed && !g->is_over) {
        if (!answer_advance(g, HANG_UP_CHECK_NS)) end_stream(g);
        if (g->out.size || !ping_ns || clock_now_ns() - start_ns < ping_ns) continue;
        buffer_printf(&g->out, ":\n\n");
        if (g->has_begun && g->api->keep_alive) g->api->keep_alive(g);
    }
    exchange_run_timeout(g->exchange, true);
}

/* It blocks rather than return 0, on which the library would spin. */
static ssize_t read_stream(void *owner, uint64_t position, char *to, size_t most_bytes) {
    (void)position;
    generation *g = owner;
    if (g->sent_bytes == g->out.size) await_events(g);
    if (g->out.failed) return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t size = MIN(most_bytes, g->out.size - g->sent_bytes);
    if (!size) return MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(to, g->out.data + g->sent_bytes, size);
    g->sent_bytes += size;
    return (ssize_t)size;
}

void generation_respond(generation *g) {
    exchange *x = g->exchange;
    if (!g->job) return;
    if (!g->streams) {
        while (answer_advance(g, HANG_UP_CHECK_NS)) continue;
        if (g->finish) respond_json(x, g->api->describe(g));
    } else if ((x->response = MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, 4 * KIB, read_stream, g, NULL))) {
        MHD_add_response_header(x->response, MHD_HTTP_HEADER_CONTENT_TYPE, "text/event-stream");
        MHD_add_response_header(x->response, "X-Accel-Buffering", "no"); /* or nginx would hold the events back */
    } else {
        refuse_for_memory(x);
    }
}
