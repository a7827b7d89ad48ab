/* A stream of bytes to valid UTF-8, since a token may end inside a character. */
#include "text/tokenizer/vocabulary.h"

#include <string.h>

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
