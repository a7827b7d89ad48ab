/* Real templates, the marks on data, errors and limits. */
#include "text/jinja/jinja.h"
#include "support/check.h"

#include <stdio.h>

static const struct tm second_of_january = {.tm_year = 126, .tm_mday = 2};

static bool render(slice source, const jinja_input *input, jinja_output *out, error *err) {
    *out = (jinja_output){0};
    jinja *j = jinja_parse(source, err);
    bool ok = j && jinja_render(j, input, out, NULL, err);
    jinja_destroy(j);
    return ok;
}

static buffer read_template(const char *name) {
    char relative[256];
    snprintf(relative, sizeof relative, "data/templates/%s", name);
    buffer source = {0};
    error err;
    CHECK_OK(buffer_read_file(&source, test_shared_path(relative), MIB, &err), err);
    return source;
}

/* As an editor on Windows would save it. */
static buffer with_bom_and_crlf(buffer source) {
    buffer out = {0};
    buffer_printf(&out, "\xef\xbb\xbf");
    for (size_t i = 0; i < source.size; i++) {
        if (source.data[i] == '\n') buffer_append(&out, "\r", 1);
        buffer_append(&out, &source.data[i], 1);
    }
    return out;
}

static void check_recorded(buffer source, const json_t *renders, const char *case_name, const json_t *expected) {
    jinja_input input = {.data = json_object_get(json_object_get(renders, "cases"), case_name),
                         .trusted = json_object_get(renders, "common"),
                         .now = &second_of_january};
    jinja_output out;
    error err;
    bool ok = render((slice){source.data, source.size}, &input, &out, &err);
    if (json_is_string(expected)) {
        CHECK_OK(ok, err);
        CHECK_TEXT_EQ(out.text.data, json_string_value(expected));
    } else {
        CHECK(!ok);
        CHECK_CONTAINS(err.message, json_string_value(json_object_iter_value(json_object_iter((json_t *)expected))));
    }
    jinja_output_free(&out);
}

TEST(real_templates_render_as_recorded) {
    json_t *renders = json_load_file(test_shared_path("data/templates/renders.json"), 0, NULL), *cases, *expected;
    const char *name, *case_name;
    size_t count = 0;
    json_object_foreach(json_object_get(renders, "expected"), name, cases) {
        buffer source = read_template(name), windows = with_bom_and_crlf(source);
        json_object_foreach(cases, case_name, expected) {
            test_context("%s, %s", name, case_name);
            check_recorded(source, renders, case_name, expected);
            check_recorded(windows, renders, case_name, expected);
            count++;
        }
        buffer_free(&source);
        buffer_free(&windows);
    }
    CHECK_GT(count, 69);
    json_decref(renders);
}

/* Compares the output with each run of data put between « and ». */
static void check_marks(const char *source, const char *expected) {
    static const char *const words[] = {"user", NULL};
    json_t *data = json_pack("{s:s,s:s,s:s,s:{s:[i,s]}}", "s", " a,b ", "role", "user", "t", "data", "d", "k", 1, "\n");
    json_t *trusted = json_pack("{s:s}", "t", "own");
    jinja_output out;
    error err;
    test_context("%s", source);
    CHECK_OK(
        render(slice_of(source), &(jinja_input){.data = data, .trusted = trusted, .trusted_words = words}, &out, &err),
        err);
    CHECK_EQ(out.is_data.size, out.text.size);

    buffer shown = {0};
    for (size_t i = 0; i < out.text.size; i++) {
        const char *mark = &out.is_data.data[i];
        buffer_printf(&shown, "%s%c%s", *mark && (!i || !mark[-1]) ? "«" : "", out.text.data[i],
                      *mark && !mark[1] ? "»" : "");
    }
    CHECK(shown.data);
    CHECK_TEXT_EQ(shown.data, expected);
    buffer_free(&shown);
    jinja_output_free(&out);
    json_decref(data);
    json_decref(trusted);
}

TEST(data_stays_marked_through_every_operation) {
    check_marks("<{{ s }}>{{ t }} {{ '<|' + role + '|>' }}", "<« a,b »>own <|user|>");
    check_marks("{{ ('<' + s|trim ~ '>')[1:] }}{{ ('<' + s)[::-1] }}", "«a,b»>« b,a »<");
    check_marks("{{ ('x,y' + s).split(',')|join('+') }}", "x+y« a»+«b »");
    check_marks("{{ ('x' + s)|upper|replace(',', '-') }}", "X« A»-«B »");
    check_marks("{{ '-'|replace('-', s) }}.{{ '<{}>'.format(s) }}.{{ s.strip() * 2 }}", "« a,b ».<« a,b »>.«a,ba,b»");
    check_marks("{{ d|tojson }}.{{ ['x', s]|tojson }}", "«{\"k\": [1, \"\\n\"]}».[\"x\", «\" a,b \"»]");
    check_marks("{% for k, v in d|dictsort %}{{ k }}={{ v[0] + 1 }};{{ v }}{% endfor %}", "«k»=«2»;«[1, '\\n']»");
    check_marks("{% macro f(x) %}<{{ x }}>{% endmacro %}{% set y %}{{ f(s) }}!{% endset %}{{ y }}", "<« a,b »>!");
    check_marks("{% for c in 'x' + s|trim %}{{ c }}.{% endfor %}{{ strftime_now(s) }}", "x.«a».«,».«b».« a,b »");
    check_marks("{% generation %}<{{ s }}{% endgeneration %}", "<« a,b »");
}

static void check_refused(const char *source, const char *cause) {
    test_context("%s", source);
    jinja_output out;
    error err;
    CHECK(!render(slice_of(source), &(jinja_input){0}, &out, &err));
    CHECK_CONTAINS(err.message, cause);
    CHECK(!out.text.data);
}

TEST(an_error_names_the_construct_and_its_line) {
    static const char *const cases[][2] = {
        {"a\n{% include 'x' %}", "line 2: the tag 'include' is not supported"},
        {"{# \n #}\n{{ 1|wordwrap }}", "line 3: the filter 'wordwrap' is not supported"},
        {"{{ 'a\nb' is escaped }}", "line 2: the test 'escaped' is not supported"},
        {"{{ [].insert(0, 1) }}", "the method 'insert' is not supported"},
        {"{{ [1].pop(1) }}", "pop has no such item"},
        {"{% set l = [] %}{{ l.append(l) }}{{ l }}", "deep"},
        {"{{ lipsum() }}", "'lipsum' is undefined"},
        {"{{ '%s' % 1 }}", "formatting with %"},
        {"{{ '{0}'.format(1) }}", "no field but {}"},
        {"\n{{ a.b }}", "line 2: 'a' is undefined"},
        {"{{ 'a' + 1 }}", "expected a string, not an integer"},
        {"{{ none|length }}", "cannot take the length of none"},
        {"{{ 1 // 0 }}", "division by zero"},
        {"{{ 2 ** 63 }}", "64 bits"},
        {"{{ 'a'|trim(x=1) }}", "'trim' has no parameter 'x'"},
        {"{% set a, b = [1] %}", "cannot unpack 1"},
        {"{% set a = {} %}{% set a.b = 1 %}", "only a namespace"},
        {"{% if 1 %}\n\na", "line 3: expected 'endif', found the end"},
        {"{% for a in b %}{% endif %}", "expected 'endfor', found 'endif'"},
        {"{% endfor %}", "unexpected 'endfor'"},
        {"{% for a in b %}{% macro f() %}{% break %}", "'break' is outside a loop"},
        {"\n{{ 'a }}\n\nb", "line 2: a string is never closed"},
        {"{{ a\n\n", "line 1: '{{' is never closed"},
        {"{{ '\\ud800' }}", "malformed escape"},
        {"\n\xff", "line 2: the template is not valid UTF-8"},
        {"{{ raise_exception('No ' ~ 'user.') }}", "line 1: No user."},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) check_refused(cases[i][0], cases[i][1]);
}

static void check_too_deep(const char *start, const char *repeated, const char *end) {
    buffer source = {0};
    buffer_printf(&source, "%s", start);
    for (int i = 0; i < 20000; i++) buffer_printf(&source, "%s", repeated);
    buffer_printf(&source, "%s", end);
    check_refused(source.data, "nested more than");
    buffer_free(&source);
}

TEST(depth_is_bounded) {
    static const char *const openings[] = {"(", "[", "-", "not ", "1+", "1 if 1 else ", "a|d(", "a["};
    for (size_t i = 0; i < COUNT_OF(openings); i++) check_too_deep("{{ ", openings[i], "1 }}");
    check_too_deep("", "{% if 1 %}", "");
    check_too_deep("{% set ", "(", " %}");
    check_refused("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested more than");
    check_refused("{% set n = namespace(a=0) %}{% for i in range(9999) %}{% set n.a = [n.a] %}{% endfor %}{{ n.a }}",
                  "nested more than");
}

TEST(time_and_memory_are_bounded) {
    check_refused("{% set s = 'a' * 99999 %}{% for i in range(99999) %}{{ s.find('b') }}{% endfor %}", "steps");
    check_refused("{% set s = 'a' * 99999 %}{% for i in range(99999) %}{{ s }}{% endfor %}", "of memory");
    check_refused("{{ range(10 ** 12) }}", "a range has over");
}

static void check_prints(const char *source, const char *expected) {
    test_context("%s", source);
    jinja_output out;
    error err;
    CHECK_OK(render(slice_of(source), &(jinja_input){0}, &out, &err), err);
    CHECK_TEXT_EQ(out.text.data, expected);
    jinja_output_free(&out);
}

/* Run to their ends, the inner loops would take 5,000 million iterations. */
TEST(a_loop_that_idles_behind_a_flag_takes_linear_steps) {
    check_prints("{% set n = namespace(sum=0) %}{% for i in range(99999) %}{% set f = namespace(done=false) %}"
                 "{% for k in range(i, -1, -1) %}{% if not f.done %}{% set n.sum = n.sum + k %}{% set f.done = true %}"
                 "{% endif %}{% endfor %}{% endfor %}{{ n.sum }}",
                 "4999850001");
}

TEST(a_loop_goes_on_while_an_iteration_reads_or_changes_anything) {
    check_prints("{% for i in range(3) %}a{% endfor %}", "aaa");
    check_prints("{% for i in range(3) %}{{ 'a' if i == 2 }}{% endfor %}", "a");
    check_prints("{% for i in range(3) %}{{ 'a' if loop.last }}{% endfor %}", "a");
    check_prints("{% for i in range(3) %}{% for k in [0] %}{{ 'a' if i == 2 }}{% endfor %}{% endfor %}", "a");
    check_prints("{% set n = namespace(a=0) %}{% macro f() %}{% set n.a = n.a + 1 %}{% endmacro %}"
                 "{% for i in range(3) %}{{ f() }}{% endfor %}{{ n.a }}",
                 "3");
}

TEST(ranges_and_slices_that_share_items_stay_apart) {
    check_prints("{% set a = range(1, 3) %}{% set b = range(2, -1, -1) %}{% set c = range(8, 5, -1) %}"
                 "{{ a[:1] + [9] }}{{ range(7, 9) }}{{ a }}{{ b }}{{ c }}{{ a[2:1] }}{{ range(1, -3, -1) }}",
                 "[1, 9][7, 8][1, 2][2, 1, 0][8, 7, 6][][1, 0, -1, -2]");
}

TEST(gathering_output_in_a_variable_takes_linear_memory) {
    const char *source = "{% set n = namespace(out='') %}{% set s = 'a' * 100 %}"
                         "{% for i in range(20000) %}{% set n.out = n.out + s %}{% endfor %}{{ n.out }}";
    jinja_output out;
    error err;
    CHECK_OK(render(slice_of(source), &(jinja_input){0}, &out, &err), err);
    CHECK_EQ(out.text.size, 2000000);
    jinja_output_free(&out);
}

/* Replaces a few bytes by a random one, or by a span from elsewhere. */
static void mutate(buffer *b, uint64_t *random) {
    size_t at = random_next(random) % b->size, from = random_next(random) % b->size;
    size_t cut = random_next(random) % 4, copied = random_next(random) % 8;
    char byte = (char)random_next(random);
    cut = MIN(cut, b->size - at);
    buffer changed = {0};
    buffer_append(&changed, b->data, at);
    buffer_append(&changed, copied ? b->data + from : &byte, copied ? MIN(copied - 1, b->size - from) : 1);
    buffer_append(&changed, b->data + at + cut, b->size - at - cut);
    buffer_free(b);
    *b = changed;
}

TEST(a_mutated_template_renders_or_fails_cleanly) {
    static const char *const sources[] = {
        "{% macro f(a, b=[1.5, -2]) -%} {{ a|tojson(indent=2) ~ b[::-1] }} {# c #}{% endmacro %}\n{{ f(m, b='é\\x41') "
        "}}",
        "{% set n = namespace(i=0) %}{% for k, v in m[0]|dictsort if k is not none %}{% set n.i = n.i + loop.index %}"
        "{{ v.split(' ')[-1].strip('a')|upper }}{% if n.i > 2 %}{% break %}{% endif %}{% else %}x{% endfor %}",
        "{% set t | trim %} {{ m|selectattr('r', 'eq', 'u')|map(attribute='c')|join(',') }}{% endset %}"
        "{{ {'a': (t, 7 // 2 % 3)} if 'a' in t and 1 < 2 else t[1:]|replace('a', 'b')|int }}",
    };
    json_t *data = json_pack("{s:[{s:s,s:s}]}", "m", "r", "u", "c", "a bé");
    size_t rendered_count = 0, trial_count = 12000;
    for (uint64_t seed = 0; seed < trial_count; seed++) {
        buffer source = {0};
        buffer_printf(&source, "%s", sources[seed % COUNT_OF(sources)]);
        uint64_t random = seed;
        for (uint64_t i = 0; i <= seed % 2; i++) mutate(&source, &random);
        test_context("seed %" PRIu64, seed);

        jinja_output out;
        error err;
        if (render((slice){source.data, source.size}, &(jinja_input){.data = data}, &out, &err)) {
            CHECK_EQ(out.is_data.size, out.text.size);
            rendered_count++;
        } else {
            CHECK_CONTAINS(err.message, "line ");
        }
        jinja_output_free(&out);
        buffer_free(&source);
    }
    CHECK_GT(rendered_count, trial_count / 20.0);
    CHECK_LE(rendered_count, trial_count * 0.9);
    json_decref(data);
}
