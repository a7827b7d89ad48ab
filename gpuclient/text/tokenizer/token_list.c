#include "base/meter.h"
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

void token_list_append(token_list *list, uint32_t token) {
    if (list->failed) return;
    if (list->count == list->capacity) {
        size_t capacity = MAX(2 * list->capacity, 16);
        bool may_grow = meter_take((capacity - list->capacity) * sizeof *list->ids);
        uint32_t *ids = may_grow ? reallocarray(list->ids, capacity, sizeof *ids) : NULL;
        list->failed = !ids;
        if (!ids) return;
        list->ids = ids;
        list->capacity = capacity;
    }
    list->ids[list->count++] = token;
}

void token_list_free(token_list *list) {
    meter_give_back(list->capacity * sizeof *list->ids);
    free(list->ids);
    *list = (token_list){0};
}
