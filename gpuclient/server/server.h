/* The HTTP server: OpenAI's, Anthropic's and llama-server's APIs over a scheduler, and the web page. Each connection
 * has a thread. One thread calls these. */
#pragma once

#include "scheduler/scheduler.h"

typedef struct server server;

/* All of it is borrowed until server_close. */
typedef struct {
    const char *host;
    uint16_t port; /* 0 takes a free one */
    uint32_t timeout_seconds;
    uint32_t ping_seconds; /* 0: never */
    const json_t *keys;    /* an array of strings; when it is empty, none is needed */
    const json_t *origins; /* likewise: pages that may call, beyond the server's own and loopback ones. "*" is all */
    bool has_page, has_slots, has_metrics, is_verbose;

    const json_t *model_names; /* the first is the model's id */
    const char *model_path;
    const plan *plan;
    const json_t *plan_report;
    const tokenizer *tokenizer;
    const chat *chat; /* NULL for a model with no template */
    const reply_format *format;

    /* What a request starts from. */
    reply_settings defaults;
    const json_t *variables;
    bool reuses_prefix;
} server_config;

/* For plan_settings.request_bytes: what the server and a reply_format take at most. */
uint64_t server_request_bytes(const gguf *g, uint32_t sequence_count, uint32_t context);

/* Listens, and answers 503 until server_start. */
server *server_open(const server_config *config, error *err);
void server_start(server *s, scheduler *jobs);
/* Call scheduler_stop first: requests get a moment to pass its error on, and then their connections are closed. */
void server_close(server *s);

/* "http://127.0.0.1:8080", with the port that it got. */
const char *server_url(const server *s);
