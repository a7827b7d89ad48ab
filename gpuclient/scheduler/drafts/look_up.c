#include "scheduler/drafts/look_up.h"

/* Of the text that ends at `end`, which holds the last token, and the whole text. */
static uint32_t match_length(const uint32_t *earlier, uint32_t earlier_count, uint32_t end) {
    uint32_t length = 1, most = MIN(end + 1, (uint32_t)MOST_MATCH_TOKENS);
    while (length < most && earlier[end - length] == earlier[earlier_count - length]) length++;
    return length;
}

enum { BLOCK_TOKENS = 32 };

/* Whether a match of over `back` tokens may end in the block before `end`. The loop has no branch, so that the compiler
 * makes vector code of it: the search runs before every step, over the whole conversation. */
static bool may_hold_match(const uint32_t *end, const uint32_t *text_end, uint32_t last, uint32_t back) {
    const uint32_t *block = end - BLOCK_TOKENS, *before = block - back;
    uint32_t wanted = *(text_end - back), found = 0;
    for (uint32_t i = 0; i < BLOCK_TOKENS; i++) found |= -(uint32_t)(((block[i] ^ last) | (before[i] ^ wanted)) == 0);
    return found;
}

found_drafts look_up_drafts(const uint32_t *earlier, uint32_t earlier_count, uint32_t last, uint32_t most) {
    uint32_t best_length = LEAST_MATCH_TOKENS - 1, best_end = 0;
    for (uint32_t end = earlier_count; end > 0 && best_length < MOST_MATCH_TOKENS;) {
        uint32_t first = end - MIN(end, (uint32_t)BLOCK_TOKENS);
        if (first >= best_length && !may_hold_match(earlier + end, earlier + earlier_count, last, best_length))
            end = first;
        while (end > first) {
            end--;
            uint32_t length = earlier[end] == last ? match_length(earlier, earlier_count, end) : 0;
            if (length <= best_length) continue;
            best_length = length;
            best_end = end;
        }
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
