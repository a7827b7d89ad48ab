#include "scheduler/drafts/look_up.h"

/* Of the text that ends at `end`, which holds the last token, and the whole text. */
static uint32_t match_length(const uint32_t *earlier, uint32_t earlier_count, uint32_t end) {
    uint32_t length = 1, most = MIN(end + 1, (uint32_t)MOST_MATCH_TOKENS);
    while (length < most && earlier[end - length] == earlier[earlier_count - length]) length++;
    return length;
}

found_drafts look_up_drafts(const uint32_t *earlier, uint32_t earlier_count, uint32_t last, uint32_t most) {
    uint32_t best_length = 0, best_end = 0;
    for (uint32_t end = earlier_count; end-- > 0;) {
        if (earlier[end] != last) continue;
        uint32_t length = match_length(earlier, earlier_count, end);
        if (length <= best_length) continue;
        best_length = length;
        best_end = end;
        if (length == MOST_MATCH_TOKENS) break;
    }
    if (best_length < LEAST_MATCH_TOKENS) return (found_drafts){0};

    /* A match close to the end is a repetition, which goes on through the drafts themselves. */
    found_drafts found = {.match_tokens = best_length, .count = most};
    uint32_t period = earlier_count - best_end;
    for (uint32_t i = 0; i < most; i++) {
        uint32_t at = best_end + 1 + i % period;
        found.tokens[i] = at < earlier_count ? earlier[at] : last;
    }
    return found;
}
