/* Shows the Python tests the prompt that the server makes of a request, through any API and with any template. Reads a
 * JSON array of {"source", "requests": [[path, body]]} from REQUEST_JOBS. For each it writes a list to REQUEST_RESULTS,
 * of {"prompt", "continued"} or {"status", "error"}. */
#include "server/api/generation.h"
#include "unit/reply_fixture.h"

#include <stdlib.h>

static json_t *prepare(server *s, const json_t *request) {
    exchange x = {.server = s, .config = &s->config, .model = s->config.model, .method = "POST"};
    x.path = json_string_value(json_array_get(request, 0));
    x.body = json_array_get(request, 1);
    x.unread = json_copy(x.body);
    routes_find(&x);
    CHECK(x.route);

    const generation *g = generation_prepare(&x);
    json_t *result =
        g ? json_pack("{so sI}", "prompt", text_json(&g->prompt.rendered.text), "continued",
                      (json_int_t)g->prompt.continued_bytes)
          : json_pack("{si so}", "status", (int)x.refusal, "error", json_of_text(slice_of(x.cause.message)));
    generation_destroy(x.generation);
    json_decref(x.unread);
    return result;
}

static json_t *run_job(const json_t *task) {
    static server s = {.lock = PTHREAD_MUTEX_INITIALIZER};
    speaker k = speaker_open(json_string_value(json_object_get(task, "source")), NULL);
    plan p = {.facts.vocabulary = k.vocabulary};
    json_t *variables = json_object();
    s.noted = json_object();
    served_model served = {.plan = &p,
                           .tokenizer = k.f.t,
                           .chat = k.chat,
                           .format = k.format,
                           .defaults = greedy_settings(),
                           .variables = variables};
    s.config = (server_config){.model = &served};
    const json_t *requests = json_object_get(task, "requests");
    json_t *results = json_array();
    for (size_t i = 0; i < json_array_size(requests); i++)
        json_array_append_new(results, prepare(&s, json_array_get(requests, i)));
    json_decref(variables);
    json_decref(s.noted);
    speaker_close(&k);
    return results;
}

TEST(every_job_gets_a_result) {
    json_t *jobs = json_load_file(getenv("REQUEST_JOBS"), JSON_ALLOW_NUL, NULL), *results = json_array();
    CHECK(jobs);
    for (size_t i = 0; i < json_array_size(jobs); i++) json_array_append_new(results, run_job(json_array_get(jobs, i)));
    CHECK_EQ(json_dump_file(results, getenv("REQUEST_RESULTS"), JSON_COMPACT), 0);
    json_decref(jobs);
    json_decref(results);
}
