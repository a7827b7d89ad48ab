/* The table of planned settings, and their values as flags spell them. */
#include "engine/plan/plan.h"

#include <string.h>

#define WORD_VALUES(...) ((const uint64_t[]){__VA_ARGS__})
#define ROW(name, field, ...) [PLANNED_##name] = {__VA_ARGS__},
const planned_setting planned_settings[PLANNED_COUNT] = {PLANNED_SETTINGS(ROW)};

#define OFFSET(name, field, ...) [PLANNED_##name] = offsetof(plan_settings, field),
static const size_t offsets[PLANNED_COUNT] = {PLANNED_SETTINGS(OFFSET)};

choice planned_get(const plan_settings *settings, planned_id id) {
    return *(const choice *)((const char *)settings + offsets[id]);
}

void planned_set(plan_settings *settings, planned_id id, choice chosen) {
    *(choice *)((char *)settings + offsets[id]) = chosen;
}

slice word_at(const char *words, uint64_t index) {
    for (uint64_t i = 0; i < index && *words; i++) {
        words += strcspn(words, "|");
        if (*words) words++;
    }
    return (slice){words, strcspn(words, "|")};
}

static uint64_t value_of_word(const planned_setting *row, uint64_t index) {
    return row->word_values ? row->word_values[index] : index;
}

choice planned_from_flag(planned_id id, int64_t typed, setting_source source) {
    const planned_setting *row = &planned_settings[id];
    if (source == FROM_AUTOMATIC || typed < 0) return (choice){0};
    uint64_t number = (uint64_t)typed;
    if (!row->words) return (choice){.value = row->is_typed_in_mib ? number * MIB : number, .source = source};
    if (slice_is(word_at(row->words, number), "auto")) return (choice){0};
    return (choice){.value = value_of_word(row, number), .source = source};
}

void planned_spell(planned_id id, uint64_t value, buffer *out) {
    const planned_setting *row = &planned_settings[id];
    if (!row->words) {
        buffer_printf(out, "%" PRIu64, row->is_typed_in_mib ? value / MIB : value);
        return;
    }
    uint64_t index = 0;
    while (word_at(row->words, index).size && value_of_word(row, index) != value) index++;
    slice word = word_at(row->words, index);
    buffer_append(out, word.data, word.size);
}
