/* Tokens to bytes. */
#include "text/tokenizer/vocabulary.h"

void tokenizer_decode(const tokenizer *t, uint32_t token, buffer *out) {
    if (token >= t->facts.token_count) return;
    slice spelling = tokenizer_spelling(t, token);
    if (t->types[token] == TYPE_NORMAL) {
        scheme_unspell(t->scheme, spelling, out);
    } else if (t->types[token] == TYPE_USER_DEFINED) {
        buffer_append(out, spelling.data, spelling.size);
    } else if (t->types[token] == TYPE_BYTE) {
        uint8_t byte = (uint8_t)vocabulary_byte_of(spelling);
        buffer_append(out, &byte, 1);
    }
}
