/* Lists that have an item for each token of an answer, such as its log-probabilities. Their JSON is ten times the size
 * of the numbers behind it as text, and two hundred times as a tree. So a response holds a placeholder for each list,
 * and the items are printed one by one as the client reads them. */
#include "server/api/generation.h"

#include <stdlib.h>
#include <string.h>

/* A placeholder is {"@list":INDEX}. No string can hold that, since its quotes would be escaped. */
#define PLACEHOLDER_KEY "@list"
static const char placeholder_start[] = "{\"" PLACEHOLDER_KEY "\":";

json_t *list_unreported_tokens(generation *g, token_describer describe) {
    if (g->reported_tokens == g->tokens.count) return json_array();
    size_t index = g->lists.size / sizeof(token_range);
    token_range list = {.describe = describe, .next = g->reported_tokens, .end = g->tokens.count};
    buffer_append(&g->lists, &list, sizeof list);
    return g->lists.failed ? NULL : json_pack("{sI}", PLACEHOLDER_KEY, (json_int_t)index);
}

static void print_item(generation *g, buffer *to) {
    token_range *list = &g->open_list;
    append_json(to, list->describe(g, list->next++));
    buffer_printf(to, list->next < list->end ? "," : "]");
}

static void open_list(generation *g, buffer *to) {
    char *index_end;
    size_t index = strtoull(g->out.data + g->printed_bytes + strlen(placeholder_start), &index_end, 10);
    g->printed_bytes = (size_t)(index_end - g->out.data) + strlen("}");
    if (index >= g->lists.size / sizeof(token_range)) {
        to->failed = true;
        return;
    }
    memcpy(&g->open_list, g->lists.data + index * sizeof(token_range), sizeof(token_range));
    buffer_printf(to, "[");
}

static void print_up_to_list(generation *g, buffer *to) {
    slice rest = {g->out.data + g->printed_bytes, g->out.size - g->printed_bytes};
    const char *found =
        g->lists.size ? memmem(rest.data, rest.size, placeholder_start, strlen(placeholder_start)) : NULL;
    size_t size = found ? (size_t)(found - rest.data) : rest.size;
    buffer_append(to, rest.data, size);
    g->printed_bytes += size;
    if (found) open_list(g, to);
}

void print_output(generation *g, buffer *to, size_t wanted_bytes) {
    to->failed |= g->out.failed;
    while (to->size < wanted_bytes && !to->failed) {
        if (g->open_list.next < g->open_list.end) {
            print_item(g, to);
        } else if (g->printed_bytes < g->out.size) {
            print_up_to_list(g, to);
        } else {
            g->out.size = g->printed_bytes = g->lists.size = 0;
            return;
        }
    }
}
