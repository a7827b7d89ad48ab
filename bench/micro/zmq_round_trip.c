/* A bare ZeroMQ round trip, DEALER to ROUTER with default options and blocking calls: what tcp:// is compared with.
 * A request starts with the size of the reply that it wants, so one server serves every measurement. */
#include "tool/tool.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

enum { HELP, AT, SERVE, REQUEST, REPLY, COUNT };
enum { DEFAULT_BYTES = 8192, DEFAULT_COUNT = 2000, WARM_UP_COUNT = 20, TIMEOUT_MS = 10000 };
#define MOST_BYTES (64 * MIB)

static const flag flags[] = {
    [HELP] = {"-h --help", FLAG_SWITCH, .help = "Print this"},
    [AT] = {"--at", FLAG_TEXT, "tcp://ADDRESS:PORT", .help = "Where the server is"},
    [SERVE] = {"--serve", FLAG_SWITCH, .help = "Be the server: print `ready`, and answer until killed"},
    [REQUEST] = {"--request", FLAG_SIZE, "SIZE", .help = "Of a request (default: 8K)"},
    [REPLY] = {"--reply", FLAG_SIZE, "SIZE", .help = "Of a reply (default: 8K)"},
    [COUNT] = {"-n --count", FLAG_INTEGER, "N", .help = "Round trips (default: 2000)", .least = 1, .most = 10000000},
};

static uint64_t value_of(const setting *s, uint64_t otherwise) {
    return s->source ? (uint64_t)s->integer : otherwise;
}

static bool serve(void *socket, const char *endpoint, const char *bytes) {
    if (zmq_bind(socket, endpoint)) return false;
    log_line("ready");
    for (;;) {
        char route[256];
        uint64_t reply_bytes = 0;
        int route_bytes = zmq_recv(socket, route, sizeof route, 0);
        if (route_bytes < 0 || zmq_recv(socket, &reply_bytes, sizeof reply_bytes, 0) < 0) return false;
        zmq_send(socket, route, MIN((size_t)route_bytes, sizeof route), ZMQ_SNDMORE);
        zmq_send(socket, bytes, MIN(reply_bytes, MOST_BYTES), 0);
    }
}

static bool measure(void *socket, const setting *settings, char *bytes, double *times_us, uint64_t count) {
    uint64_t request_bytes = value_of(&settings[REQUEST], DEFAULT_BYTES);
    uint64_t reply_bytes = value_of(&settings[REPLY], DEFAULT_BYTES);
    if (zmq_setsockopt(socket, ZMQ_RCVTIMEO, &(int){TIMEOUT_MS}, sizeof(int)) ||
        zmq_connect(socket, settings[AT].text)) {
        return false;
    }
    double total_us = 0;
    for (int64_t i = -WARM_UP_COUNT; i < (int64_t)count; i++) {
        memcpy(bytes, &reply_bytes, sizeof reply_bytes);
        uint64_t start_ns = clock_now_ns();
        if (zmq_send(socket, bytes, request_bytes, 0) < 0 || zmq_recv(socket, bytes, reply_bytes, 0) < 0) return false;
        if (i < 0) continue;
        times_us[i] = 1e6 * clock_seconds_since(start_ns);
        total_us += times_us[i];
    }
    printf("{\"request_bytes\": %" PRIu64 ", \"reply_bytes\": %" PRIu64 ", \"count\": %" PRIu64
           ", \"mean_us\": %.1f, \"median_us\": %.1f}\n",
           request_bytes, reply_bytes, count, total_us / (double)count, tool_median(times_us, count));
    return true;
}

static bool check_settings(const setting *settings, error *err) {
    for (int i = REQUEST; i <= COUNT; i++) {
        uint64_t value = value_of(&settings[i], DEFAULT_BYTES);
        if (settings[SERVE].integer && settings[i].source) {
            return error_set(err, "%s is for the client", settings[i].name);
        }
        if (i == COUNT || (value >= sizeof value && value <= MOST_BYTES)) continue;
        return error_set(err, "%s must be from 8 bytes to %s", settings[i].name, size_format(MOST_BYTES).text);
    }
    return true;
}

static bool run(const setting *settings, error *err) {
    if (!check_settings(settings, err)) return false;
    bool is_server = settings[SERVE].integer;
    uint64_t count = value_of(&settings[COUNT], DEFAULT_COUNT);
    char *bytes = alloc_zeroed(MOST_BYTES, err);
    double *times_us = alloc_array(count, sizeof *times_us, err);
    void *context = zmq_ctx_new(), *socket = zmq_socket(context, is_server ? ZMQ_ROUTER : ZMQ_DEALER);
    bool ok = bytes && times_us && zmq_setsockopt(socket, ZMQ_LINGER, &(int){0}, sizeof(int)) == 0 &&
              (is_server ? serve(socket, settings[AT].text, bytes) : measure(socket, settings, bytes, times_us, count));
    if (!ok) {
        error_set(err, "%s: %s", settings[AT].text, errno == EAGAIN ? "no answer" : zmq_strerror(errno));
    }
    zmq_close(socket);
    zmq_ctx_term(context);
    free(bytes);
    free(times_us);
    return ok;
}

int main(int argc, char **argv) {
    tool t = {
        .name = "zmq_round_trip",
        .needed_usage = "--at ENDPOINT",
        .purpose = "Times a bare ZeroMQ round trip, and prints JSON.",
        .flags = {.flags = flags, .count = COUNT_OF(flags)},
        .needed_flag = AT,
        .help_flag = HELP,
        .run = run,
    };
    return tool_main(&t, argc, argv);
}
