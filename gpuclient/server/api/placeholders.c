/* Two kinds of JSON are never built as a tree. The response's tree holds a placeholder, which is filled in as it is
 * printed:
 *
 * - A list with an item for each token, such as log-probabilities. Its JSON is ten times the size of the numbers behind
 *   it as text, and two hundred times as a tree, so the items are printed one by one as the client reads them.
 * - JSON that is text already. A tree would round its long numbers. */
#include "server/api/generation.h"

#include <stdlib.h>
#include <string.h>

/* A placeholder is {"@later":INDEX}. No string can hold that, since its quotes would be escaped. */
#define PLACEHOLDER_KEY "@later"
static const char placeholder_start[] = "{\"" PLACEHOLDER_KEY "\":";

static json_t *add_placeholder(generation *g, placeholder p) {
    size_t index = g->placeholders.size / sizeof p;
    buffer_append(&g->placeholders, &p, sizeof p);
    return g->placeholders.failed ? NULL : json_pack("{sI}", PLACEHOLDER_KEY, (json_int_t)index);
}

json_t *list_unreported_tokens(generation *g, token_describer describe) {
    if (g->reported_tokens == g->tokens.count) return json_array();
    return add_placeholder(g, (placeholder){.describe = describe, .next = g->reported_tokens, .end = g->tokens.count});
}

json_t *insert_json_text(generation *g, const buffer *json) {
    return json->failed ? NULL : add_placeholder(g, (placeholder){.json = {.data = json->data, .size = json->size}});
}

static void print_item(generation *g, buffer *to) {
    placeholder *list = &g->open_list;
    append_json(to, list->describe(g, list->next++));
    buffer_printf(to, list->next < list->end ? "," : "]");
}

static void fill_placeholder(generation *g, buffer *to) {
    char *index_end;
    size_t index = strtoull(g->out.data + g->printed_bytes + strlen(placeholder_start), &index_end, 10);
    g->printed_bytes = (size_t)(index_end - g->out.data) + strlen("}");
    if (index >= g->placeholders.size / sizeof(placeholder)) {
        to->failed = true;
        return;
    }
    memcpy(&g->open_list, g->placeholders.data + index * sizeof(placeholder), sizeof(placeholder));
    slice start = g->open_list.describe ? slice_of("[") : g->open_list.json;
    buffer_append(to, start.data, start.size);
}

static void print_up_to_placeholder(generation *g, buffer *to) {
    slice rest = {g->out.data + g->printed_bytes, g->out.size - g->printed_bytes};
    const char *found =
        g->placeholders.size ? memmem(rest.data, rest.size, placeholder_start, strlen(placeholder_start)) : NULL;
    size_t size = found ? (size_t)(found - rest.data) : rest.size;
    buffer_append(to, rest.data, size);
    g->printed_bytes += size;
    if (found) fill_placeholder(g, to);
}

void print_output(generation *g, buffer *to, size_t wanted_bytes) {
    to->failed |= g->out.failed;
    while (to->size < wanted_bytes && !to->failed) {
        if (g->open_list.next < g->open_list.end) {
            print_item(g, to);
        } else if (g->printed_bytes < g->out.size) {
            print_up_to_placeholder(g, to);
        } else {
            g->out.size = g->printed_bytes = g->placeholders.size = 0;
            return;
        }
    }
}
