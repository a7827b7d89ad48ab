/* Lets the Python tests reach chat and reply. Reads a JSON array of jobs from TEXT_JOBS, and writes an array of results
 * to TEXT_RESULTS. A result is {"error"}, or for a job with
 *
 *   "source", "messages", "variables"               {"prompt"}
 *   "source", "variables"                           {"prompt"}, from the template alone, with nothing fitted to it
 *   "family", "variables", "schema" or "tools", "seeds"   {"answers": [{"events", "finish", "tokens", "rows"}]} */
#include "unit/reply_fixture.h"

#include <stdlib.h>

static const struct tm second_of_january = {.tm_year = 126, .tm_mday = 2};

/* Frees `out`. */
static json_t *result_of(bool ok, jinja_output *out, const error *err) {
    json_t *result =
        ok ? json_pack("{s:s%}", "prompt", out->text.data, out->text.size) : json_pack("{s:s}", "error", err->message);
    jinja_output_free(out);
    return result;
}

static json_t *render_bare(const json_t *job) {
    error err;
    jinja *j = jinja_parse(slice_of(json_string_value(json_object_get(job, "source"))), &err);
    CHECK_OK(j, err);
    jinja_input input = {.data = json_object_get(job, "variables"), .now = &second_of_january};
    jinja_output out;
    json_t *result = result_of(jinja_render(j, &input, &out, NULL, &err), &out, &err);
    jinja_destroy(j);
    return result;
}

static json_t *render(const json_t *job) {
    if (!json_object_get(job, "messages")) return render_bare(job);
    speaker k = speaker_open(json_string_value(json_object_get(job, "source")), NULL);
    chat_request request = {.messages = json_object_get(job, "messages"),
                            .variables = json_object_get(job, "variables"),
                            .now = &second_of_january};
    jinja_output out;
    json_t *result = result_of(chat_render(k.chat, &request, &out, &k.f.err), &out, &k.f.err);
    speaker_close(&k);
    return result;
}

/* Between them, these take every way through the sampler. */
static sampler_settings vary_sampling(sampler_settings s, uint64_t seed) {
    static const int32_t top_ks[] = {40, 40, 64, 5, 0};
    s.seed = (int64_t)seed;
    s.temperature = random_next(&seed) % 5 ? 1 : 0;
    s.top_k = top_ks[random_next(&seed) % COUNT_OF(top_ks)];
    s.top_p = random_next(&seed) % 3 ? 0.95f : 1;
    s.min_p = random_next(&seed) % 3 ? 0.05f : 0;
    s.repeat_penalty = random_next(&seed) % 3 ? 1 : 1.05f;
    return s;
}

static json_t *answer(speaker *k, const json_t *job) {
    json_t *messages = json_of("[{'role': 'user', 'content': 'Hi'}]"), *answers = json_array();
    chat_prompt prompt;
    CHECK_OK(chat_prepare(k->chat,
                          &(chat_request){.messages = messages, .variables = json_object_get(job, "variables")},
                          &prompt, &k->f.err),
             k->f.err);
    reply_settings settings = greedy_settings();
    settings.schema = json_object_get(job, "schema");
    settings.tools = json_object_get(job, "tools");
    settings.tool_choice = settings.tools ? TOOL_CHOICE_REQUIRED : TOOL_CHOICE_AUTO;

    const json_t *seeds = json_object_get(job, "seeds");
    for (size_t i = 0; i < json_array_size(seeds); i++) {
        uint64_t seed = (uint64_t)json_integer_value(json_array_get(seeds, i));
        settings.sampling = vary_sampling(settings.sampling, seed);
        settings.parallel_tool_calls = seed % 2;
        reply *r = reply_create(k->format, &settings, &prompt, 3000, &k->f.err);
        if (!r) break;
        reply *twin = reply_create(k->format, &settings, &prompt, 3000, &k->f.err);
        transcript t = run_noise(k, r, twin, seed);
        json_array_append_new(answers, json_pack("{s:O,s:s,s:i,s:i}", "events", t.events, "finish",
                                                 strrchr(t.shown.data, '|') + 1, "tokens", (int)t.tokens.count, "rows",
                                                 (int)t.row_count));
        transcript_free(&t);
        reply_destroy(r);
        reply_destroy(twin);
    }
    json_t *result = json_array_size(answers) ? json_pack("{s:O}", "answers", answers)
                                              : json_pack("{s:s}", "error", k->f.err.message);
    json_decref(answers);
    json_decref(messages);
    chat_prompt_free(&prompt);
    return result;
}

TEST(every_job_gets_a_result) {
    speaker families[FAMILY_TEMPLATE_COUNT];
    for (size_t i = 0; i < COUNT_OF(families); i++) families[i] = speaker_open(family_templates[i], NULL);
    json_t *jobs = json_load_file(getenv("TEXT_JOBS"), JSON_ALLOW_NUL, NULL), *results = json_array();
    CHECK(jobs);

    for (size_t number = 0; number < json_array_size(jobs); number++) {
        test_context("job %zu", number);
        const json_t *job = json_array_get(jobs, number);
        const char *family = json_string_value(json_object_get(job, "family"));
        if (!family) json_array_append_new(results, render(job));
        for (size_t i = 0; family && i < COUNT_OF(families); i++) {
            if (strcmp(family, reply_format_name(families[i].format)) == 0)
                json_array_append_new(results, answer(&families[i], job));
        }
    }
    CHECK_EQ(json_dump_file(results, getenv("TEXT_RESULTS"), JSON_COMPACT), 0);
    json_decref(jobs);
    json_decref(results);
    for (size_t i = 0; i < COUNT_OF(families); i++) speaker_close(&families[i]);
}
