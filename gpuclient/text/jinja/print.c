/* Values as Python's repr and json.dumps write them. The two differ only in spelling, so one walk serves both. */
#include "text/jinja/value.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

typedef struct {
    machine *m;
    const json_style *style;
    bool is_json;
    uint32_t level;
    builder out;
} printer;

typedef struct {
    char text[40];
} spelling;

static void put(printer *p, const char *string, origin from) {
    builder_add_string(p->m, &p->out, string, from);
}

/* Punctuation belongs to the data when its container does. */
static void put_separator(printer *p, text separator, bool is_data) {
    builder_add(p->m, &p->out, is_data ? text_of(text_bytes(separator), true) : separator);
}

/* The fewest digits that read back the same, with an exponent only outside 1e-4 to 1e16. */
static spelling spell_real(double real, bool is_json) {
    if (isnan(real)) return is_json ? (spelling){"NaN"} : (spelling){"nan"};
    spelling s;
    if (isinf(real)) {
        snprintf(s.text, sizeof s.text, "%s%s", real < 0 ? "-" : "", is_json ? "Infinity" : "inf");
        return s;
    }
    int decimals = 0;
    for (;; decimals++) {
        snprintf(s.text, sizeof s.text, "%.*e", decimals, real);
        if (decimals == 16 || strtod(s.text, NULL) == real) break;
    }
    int exponent = (int)strtol(strchr(s.text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16) snprintf(s.text, sizeof s.text, "%.*f", MAX(decimals - exponent, 1), real);
    return s;
}

static bool is_printable(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

/* Empty for a character that stands for itself. */
static spelling spell_escape(const printer *p, int32_t code, char quote) {
    static const char controls[] = "\n\r\t\b\f", letters[] = "nrtbf";
    spelling s = {""};
    const char *control = code < ' ' ? memchr(controls, code, p->is_json ? 5 : 3) : NULL;
    bool is_plain = p->is_json ? code >= ' ' && (code < 127 || !p->style->escapes_unicode) : is_printable(code);
    if (control || code == quote || code == '\\') {
        snprintf(s.text, sizeof s.text, "\\%c", control ? letters[control - controls] : code);
    } else if (is_plain) {
        return s;
    } else if (code > 0xffff && p->is_json) {
        snprintf(s.text, sizeof s.text, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    } else if (code > 0xffff) {
        snprintf(s.text, sizeof s.text, "\\U%08x", code);
    } else {
        snprintf(s.text, sizeof s.text, code > 0xff || p->is_json ? "\\u%04x" : "\\x%02x", code);
    }
    return s;
}

static void print_string(printer *p, text t, bool is_data) {
    bool avoids_single = memchr(t.data, '\'', t.size) && !memchr(t.data, '"', t.size);
    const char *quote = p->is_json || avoids_single ? "\"" : "'";
    put(p, quote, is_data);
    for (size_t from = 0, to = 0; from < t.size; from = to) {
        spelling escape = spell_escape(p, text_next(t, &to), *quote);
        if (*escape.text) {
            put(p, escape.text, text_origin(t, from));
        } else {
            builder_add(p->m, &p->out, text_part(t, from, to));
        }
    }
    put(p, quote, is_data);
}

static void break_line(printer *p, bool is_data) {
    if (!p->style->indent) return;
    put(p, "\n", is_data);
    machine_spend(p->m, p->level);
    for (uint32_t i = 0; i < p->level; i++) put_separator(p, *p->style->indent, is_data);
}

static void print_value(printer *p, value v);

static void print_member(printer *p, const value pair[2]) {
    bool needs_quotes = p->is_json && pair[0].kind != VALUE_STRING;
    if (needs_quotes) put(p, "\"", pair[0].is_data);
    print_value(p, pair[0]);
    if (needs_quotes) put(p, "\"", pair[0].is_data);
    put_separator(p, p->style->key_separator, pair[0].is_data);
    print_value(p, pair[1]);
}

static void print_container(printer *p, value v) {
    bool is_dict = v.kind == VALUE_DICT;
    bool is_tuple = v.kind == VALUE_TUPLE && !p->is_json;
    const list *items = is_dict ? dict_pairs(p->m, v.list).list : v.list;
    if (is_dict && p->style->sorts_keys) items = list_sorted(p->m, items, items, false).list;

    const char *open = "[", *close = "]";
    if (is_dict) {
        open = "{";
        close = "}";
    } else if (is_tuple) {
        open = "(";
        close = ")";
    }
    put(p, open, v.is_data);
    p->level++;
    for (size_t i = 0; i < items->count; i++) {
        if (i) put_separator(p, p->style->item_separator, v.is_data);
        break_line(p, v.is_data);
        if (is_dict) {
            print_member(p, items->items[i].list->items);
        } else {
            print_value(p, items->items[i]);
        }
    }
    p->level--;
    if (items->count) break_line(p, v.is_data);
    if (is_tuple && items->count == 1) put(p, ",", v.is_data);
    put(p, close, v.is_data);
}

static void print_value(printer *p, value v) {
    static const char *const booleans[2][2] = {{"False", "True"}, {"false", "true"}};
    machine_enter(p->m);
    if (v.kind == VALUE_STRING) {
        print_string(p, *v.text, v.is_data);
    } else if (value_is_list(v) || v.kind == VALUE_DICT) {
        print_container(p, v);
    } else if (v.kind == VALUE_NONE) {
        put(p, p->is_json ? "null" : "None", v.is_data);
    } else if (v.kind == VALUE_BOOLEAN) {
        put(p, booleans[p->is_json][v.integer], v.is_data);
    } else if (v.kind == VALUE_INTEGER) {
        spelling s;
        snprintf(s.text, sizeof s.text, "%" PRId64, v.integer);
        put(p, s.text, v.is_data);
    } else if (v.kind == VALUE_REAL) {
        machine_spend(p->m, 100); /* the search for its digits is slow */
        spelling s = spell_real(v.real, p->is_json);
        put(p, s.text, v.is_data);
    } else if (v.kind == VALUE_UNDEFINED && !p->is_json) {
        put(p, "Undefined", false);
    } else {
        value_refuse(p->m, "cannot print", v);
    }
    machine_leave(p->m);
}

static text print(machine *m, value v, const json_style *style, bool is_json) {
    printer p = {.m = m, .style = style, .is_json = is_json};
    print_value(&p, v);
    return builder_text(&p.out);
}

text value_to_text(machine *m, value v) {
    static const json_style style = {.item_separator = {.data = ", ", .size = 2},
                                     .key_separator = {.data = ": ", .size = 2}};
    if (v.kind == VALUE_STRING) return *v.text;
    return value_is_defined(v) ? print(m, v, &style, false) : text_of(slice_of(""), false);
}

text value_to_json(machine *m, value v, const json_style *style) {
    return print(m, v, style, true);
}
