/* The language, construct by construct. Each expected text is what Jinja2 renders with the settings of transformers. */
#include "support/check.h"
#include "text/jinja/jinja.h"

static void check(const char *source, const char *expected) {
    json_t *data =
        json_loads("{\"s\": \" héllo Wörld \", \"xs\": [3, 1, 2], \"d\": {\"b\": 1, \"A\": null, \"items\": 0.1},"
                   " \"people\": [{\"n\": \"x\", \"age\": 3}, {\"n\": \"Y\"}, {\"n\": \"z\", \"age\": 1}]}",
                   0, NULL);
    jinja_input input = {.data = data, .now = &(struct tm){.tm_year = 126, .tm_mday = 2}};
    test_context("%s", source);
    error err;
    jinja_output out;
    jinja *j = jinja_parse(slice_of(source), &err);
    CHECK_OK(j && jinja_render(j, &input, &out, NULL, &err), err);
    CHECK_TEXT_EQ(out.text.data, expected);
    jinja_output_free(&out);
    jinja_destroy(j);
    json_decref(data);
}

TEST(white_space_is_as_in_jinja2) {
    check("a\n  {% if 1 %}\n b\n  {% endif %}\nc\n\n", "a\n b\nc\n");
    check("a \n {{- 1 -}} \n b {{ 2 }}\n  {{ 3 }}", "a1b 2\n  3");
    check("a {% if 1 %} b {%- endif -%} \n c", "a  bc");
    check("  {%+ if 1 +%}\na{% endif %}", "  \na");
    check("  {# c #}\na {#- {{ -#} b{##}", "ab");
    check("a\r\n{% if 1 %}\r\n{{ 'b\r\nc' }}\r{% endif %}\r\n", "a\nb\nc\n");
    check("{ a } %} {{ '}}' }}{{ {'a': {'b': 1}} }}", "{ a } %} }}{'a': {'b': 1}}");
    check("", "");
}

TEST(literals_are_as_in_jinja2) {
    check("{{ 'a\\n\\'\\x41\\u00e9\\101\\q' \"b\" }}", "a\n'AéA\\qb");
    check("{{ [1, 2.0, true, None, (1,), (), 'a', {1: 2},] }}", "[1, 2.0, True, None, (1,), (), 'a', {1: 2}]");
    check("{{ 1e16 }} {{ 1e15 }} {{ 0.0001 }} {{ 1.5e-5 }} {{ 0.1 + 0.2 }}",
          "1e+16 1000000000000000.0 0.0001 1.5e-05 0.30000000000000004");
    check("{{ [\"it's\", '\"\\'', '\\t\\x01\\xa0é\\u2028', nothing] }}",
          "[\"it's\", '\"\\'', '\\t\\x01\\xa0é\\u2028', Undefined]");
    check("{{ 1, 2 }}", "(1, 2)");
}

TEST(operators_are_as_in_jinja2) {
    check("{{ 1 + 2 * 3 - 4 }} {{ 7 / 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 % -3 }} {{ 2 ** 3 ** 2 }} {{ 2 ** -1 }}",
          "3 3.5 -4 2 -2 64 0.5");
    check("{{ -7.5 // 2 }} {{ -7.5 % 2 }} {{ true + 1 }} {{ -xs[0]|abs }} {{ +1 }}", "-4.0 0.5 2 3 1");
    check("{{ 'ab' * 2 }} {{ 2 * [0] + [1] }} {{ 1 ~ none ~ nothing ~ 2 * 2 }}", "abab [0, 0, 1] 1None4");
    check("{{ 1 < 2 <= 2 }} {{ 3 > 2 > 2 }} {{ 'a' >= 'b' }} {{ [1, 2] < [1, 3] }} {{ [1] < [1, 0] }}",
          "True False False True True");
    check("{{ 1 == 1.0 }} {{ [1] == (1,) }} {{ {'a': 1, 'b': 2} == {'b': 2, 'a': 1} }} {{ nothing != none }}",
          "True False True True");
    check("{{ 'll' in s }} {{ 4 not in xs }} {{ 'A' in d }} {{ 1 in nothing }} {{ not 1 in xs }}",
          "True True True False False");
    check("{{ 0 or 'a' }} {{ '' and nothing.x }}|{{ 1 if 0 }}|{{ 1 if 0 else 2 if 0 else 3 }}", "a ||3");
}

TEST(subscripts_are_as_in_jinja2) {
    check("{{ xs[-1] }} {{ xs.0 }} {{ xs[3] }}|{{ s[2] }} {{ d['items'] }} {{ d.A }} {{ d.A.x }}|",
          "2 3 |é 0.1 None |");
    check("{{ xs[1:] }} {{ xs[::-1] }} {{ xs[-9:9:2] }} {{ xs[2:0:-1] }} {{ xs[:-1] }} {{ xs[2:1] }}",
          "[1, 2] [2, 1, 3] [3, 2] [2, 1] [3, 1] []");
    check("{{ s[2:-3] }}|{{ s[::-2] }}|{{ s[5:2] }}|{{ s[:99] }}", "éllo Wör| lö lé || héllo Wörld ");
}

TEST(statements_are_as_in_jinja2) {
    check("{% for x in xs %}{% if x == 1 %}a{% elif x == 2 %}b{% else: %}c{% endif %}{% endfor %}", "cab");
    check("{% for x in xs %}{{ loop.index }}{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.length }} {% endfor %}",
          "1323 2213 3103 ");
    check("{% for x in xs %}{{ loop.previtem }}<{{ loop.nextitem }}{{ loop.cycle('a', 'b') }} {% endfor %}",
          "<1a 3<2b 1<a ");
    check("{% for x in xs if x > 1 %}{{ loop.index0 }}{{ loop.first }}{{ loop.last }}{% endfor %}",
          "0TrueFalse1FalseTrue");
    check("{% for x in nothing %}a{% else %}b{% endfor %}{% for c in 'é1' %}{{ c }},{% endfor %}", "bé,1,");
    check("{% for x in range(5) %}{% if x == 1 %}{% continue %}{% elif x == 3 %}{% break %}{% endif %}{{ x }}{% endfor "
          "%}",
          "02");
    check("{% for a, (b, c) in [(1, 'xy')] %}{{ a }}{{ c }}{% endfor %}{% set a, b = 4, 5 %}{{ b }}", "1y5");
    check("{% set a = 0 %}{% for x in xs %}{{ a }}{% set a = x %}{{ a }}{% endfor %}{{ a }}", "0301020");
    check("{% set n = namespace(a=0) %}{% for x in xs %}{% set n.a = n.a + x %}{% endfor %}{{ n.a }}", "6");
    check("{% set a | trim | upper %} x{{ 1 }} {% endset %}{{ a }}{% filter lower %}AB{% endfilter %}", "X1ab");
    check("{% macro f(n, b=n * 2) %}{{ b }}{{ f(b=0, n=n - 1) if n }}{% endmacro %}{{ f(2) }}", "400");
    check("{% macro f(a) %}{{ a is defined }}{{ x }}{% endmacro %}{% for x in [1] %}{{ f() }}{% endfor %}", "False");
    check("{% set a = s + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}{{ a }}{{ b[1:] + 'd' }}{{ c }}",
          " héllo Wörld ahéllo Wörld abd héllo Wörld ac");
}

TEST(strings_are_as_in_jinja2) {
    check("{{ s|trim }}|{{ s.lstrip() }}|{{ s.rstrip(' dlrö') }}|{{ '\\u3000a\\x1f'|trim }}|{{ s|length }}",
          "héllo Wörld|héllo Wörld | héllo W|a|13");
    check("{{ s|upper }}{{ s.lower() }}{{ s|title }}{{ 'aB c'|capitalize }}{{ 'ß'|upper }}",
          " HÉLLO WÖRLD  héllo wörld  Héllo Wörld Ab cSS");
    check("{{ s.split() }} {{ s.split('l') }} {{ s.split(none, 1) }} {{ 'a,b,c'.split(',', maxsplit=1) }}",
          "['héllo', 'Wörld'] [' hé', '', 'o Wör', 'd '] ['héllo', 'Wörld '] ['a', 'b,c']");
    check(
        "{{ s.startswith(('x', ' h')) }} {{ s.endswith('d') }} {{ s.find('W') }} {{ s.find('x') }} {{ s.count('l') }}",
        "True False 7 -1 3");
    check(
        "{{ s|replace('l', 'L') }}{{ s.replace('l', '', 2) }}{{ '-'.join(['a', 'b']) }} {{ '<{}|{}>'.format(1, 'a') }}",
        " héLLo WörLd  héo Wörld a-b <1|a>");
    check("{{ 'a\\n\\nb'|indent(2) }}|{{ 'a\\n\\nb'|indent('>', true, true) }}", "a\n\n  b|>a\n>\n>b");
    check("{{ strftime_now('%B %d, %Y') }}", "January 02, 2026");
}

TEST(tojson_is_as_in_jinja2) {
    check("{{ d|tojson }} {{ d|tojson(sort_keys=true, separators=(',', ':')) }}",
          "{\"b\": 1, \"A\": null, \"items\": 0.1} {\"A\":null,\"b\":1,\"items\":0.1}");
    check("{{ {'a': [1, (2,)], 'b': {}, 3: []}|tojson(indent=2) }}",
          "{\n  \"a\": [\n    1,\n    [\n      2\n    ]\n  ],\n  \"b\": {},\n  \"3\": []\n}");
    check("{{ '<é\"\\\\\\n\\x01\\x7f😀'|tojson }} {{ 'é\\x7f😀'|tojson(ensure_ascii=true) }}",
          "\"<é\\\"\\\\\\n\\u0001\177😀\" \"\\u00e9\\u007f\\ud83d\\ude00\"");
}

TEST(sequences_are_as_in_jinja2) {
    check("{{ xs|first }}{{ xs|last }}{{ []|first }} {{ xs|join('-') }} {{ people|join(attribute='n') }} {{ d|list }}",
          "32 3-1-2 xYz ['b', 'A', 'items']");
    check("{{ xs|sort }} {{ xs|reverse|list }} {{ xs|min }}{{ xs|max }}{{ xs|sum }} {{ ['a', 'A', 'b']|unique|list }}",
          "[1, 2, 3] [2, 1, 3] 136 ['a', 'b']");
    check("{{ people|sort(attribute='n', reverse=true)|map(attribute='age', default=0)|list }}", "[1, 0, 3]");
    check("{{ d|dictsort }} {{ {'a': 2, 'b': 1}|dictsort(by='value') }} {{ nothing|items|list }}",
          "[('A', None), ('b', 1), ('items', 0.1)] [('b', 1), ('a', 2)] []");
    check("{{ d.keys()|list }} {{ d.values()|list }} {{ d.items()|first }} {{ d.get('x') }} {{ d.get('x', 2) }}",
          "['b', 'A', 'items'] [1, None, 0.1] ('b', 1) None 2");
    check("{{ people|selectattr('age')|map(attribute='n')|map('upper')|join }} {{ people|rejectattr('n', 'in', "
          "'xz')|list }}",
          "XZ [{'n': 'Y'}]");
    check("{{ xs|select('>', 1)|list }} {{ xs|reject('odd')|list }} {{ none|select|list }} {{ 1 if []|select }}",
          "[3, 2] [2] [] 1");
    check("{{ [{'a': {'b': 1}}]|map(attribute='a.b')|list }} {{ range(5, 0, -2)|list }} {{ dict({'a': 1}, b=2) }}",
          "[1] [5, 3, 1] {'a': 1, 'b': 2}");
}

TEST(conversions_are_as_in_jinja2) {
    check("{{ nothing|default('a') }}{{ none|default('b') }}{{ ''|d('c', true) }}{{ nothing|default }}", "aNonec");
    check(
        "{{ ' 12 '|int }} {{ '-1.9'|int }} {{ 'x'|int }} {{ 'x'|int(7) }} {{ 2.5|int }} {{ '1'|float }} {{ none|int }}",
        "12 -1 0 7 2 1.0 0");
}

TEST(predicates_are_as_in_jinja2) {
    check("{% for v in [1, 1.0, true, none] %}{{ [v is number, v is integer, v is float, v is true] }}{% endfor %}",
          "[True, True, False, False][True, False, True, False][True, False, False, True][False, False, False, False]");
    check("{% for v in ['', {}, nothing, 0] %}{{ [v is sequence, v is iterable, v is mapping, v is string] }}{% endfor "
          "%}",
          "[True, True, False, True][True, True, True, False][True, True, False, False][False, False, False, False]");
    check("{{ 6 is divisibleby 3 }} {{ 3 is not even }} {{ 0 is sameas false }} {{ 1 is eq(1) and range is callable }}",
          "True True False True");
}

/* As Jinja2 renders these outside its immutable sandbox. */
TEST(append_and_pop_change_a_list_but_no_copy_or_slice_of_it) {
    check(
        "{% set all, tail = xs | list, xs[1:] %}{{ xs.pop() }} {{ xs.append(7) }} {{ all.append(8) }} {{ xs.pop(0) }} "
        "{{ [xs, all, tail] }} {{ all.pop(-3) }} {{ [all, tail] }}",
        "2 None None 3 [[1, 7], [3, 1, 2, 8], [1, 2]] 1 [[3, 2, 8], [1, 2]]");
    check("{% set r = range(3) | list %}{% set _ = r.pop() %}{% set _ = r.append(9) %}{{ r }} {{ range(3) | list }}",
          "[0, 1, 9] [0, 1, 2]");
    check("{% set l = [] %}{% for i in range(3) %}{% if l.append(0) %}{% endif %}{% endfor %}{{ l }}", "[0, 0, 0]");
}
