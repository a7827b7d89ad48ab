/* Tokens to bytes, and bytes to valid UTF-8. */
#include "text/tokenizer/vocabulary.h"

#include <string.h>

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

/* The size of the character that the held bytes can still become, or 0. Only a second byte has a narrower range than
 * 80 to BF, and that range always includes one of those two ends. */
static size_t completed_bytes(const utf8_stream *s) {
    uint8_t low[4] = {0x80, 0x80, 0x80, 0x80}, high[4] = {0xbf, 0xbf, 0xbf, 0xbf};
    memcpy(low, s->held, s->held_count);
    memcpy(high, s->held, s->held_count);
    size_t bytes = character_bytes((const char *)low, sizeof low);
    return bytes ? bytes : character_bytes((const char *)high, sizeof high);
}

void utf8_stream_flush(utf8_stream *s, buffer *out) {
    if (s->held_count) buffer_append(out, "\xef\xbf\xbd", 3);
    s->held_count = 0;
}

void utf8_stream_write(utf8_stream *s, slice bytes, buffer *out) {
    for (size_t i = 0; i < bytes.size; i++) {
        s->held[s->held_count++] = (uint8_t)bytes.data[i];
        size_t size = completed_bytes(s);
        if (!size) {
            if (s->held_count > 1) i--; /* the byte that broke one character may start the next */
            utf8_stream_flush(s, out);
        } else if (size == s->held_count) {
            buffer_append(out, s->held, size);
            s->held_count = 0;
        }
    }
}
