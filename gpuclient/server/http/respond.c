/* Responses and their bodies. */
#include "server/internal.h"
#include "text/chat/chat.h"

#include <string.h>

static int append_dumped(const char *text, size_t size, void *out) {
    buffer_append(out, text, size);
    return 0;
}

void append_json(buffer *out, json_t *value) {
    size_t flags = JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15);
    if (json_dump_callback(value, append_dumped, out, flags)) out->failed = true;
    json_decref(value);
}

void respond_json(exchange *x, json_t *value) {
    buffer text = {0};
    append_json(&text, value);
    respond_text(x, JSON_CONTENT_TYPE, &text);
}

void respond_text(exchange *x, const char *content_type, buffer *text) {
    if (text->failed) {
        buffer_free(text);
        respond_discard(x);
        refuse_for_memory(x);
        return;
    }
    respond_with(x, content_type, text->size, respond_read_out);
    x->out = *text;
}

void respond_with(exchange *x, const char *content_type, uint64_t bytes, response_reader read) {
    respond_discard(x);
    x->read = read;
    x->response_bytes = bytes;
    x->response = MHD_create_response_from_callback(bytes, RESPONSE_BLOCK_BYTES, respond_read, x, NULL);
    if (x->response) {
        MHD_add_response_header(x->response, MHD_HTTP_HEADER_CONTENT_TYPE, content_type);
    } else {
        refuse_for_memory(x);
    }
}

void respond_discard(exchange *x) {
    if (x->response) MHD_destroy_response(x->response);
    x->response = NULL;
    buffer_free(&x->out);
    x->sent_bytes = 0;
}

ssize_t respond_read_out(exchange *x, char *to, size_t most_bytes) {
    if (x->out.failed) return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t size = MIN(most_bytes, x->out.size - x->sent_bytes);
    if (!size) return MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(to, x->out.data + x->sent_bytes, size);
    x->sent_bytes += size;
    return (ssize_t)size;
}

ssize_t respond_read(void *owner, uint64_t position, char *to, size_t most_bytes) {
    (void)position;
    exchange *x = owner;
    connection_set_phase(x, PHASE_WORK);
    ssize_t size = x->read(x, to, most_bytes);
    connection_set_phase(x, PHASE_TRANSFER);
    return size;
}

json_t *text_json(const buffer *text) {
    return text->failed ? NULL : json_of_text((slice){text->data, text->size});
}

json_t *name_json(const char *name) {
    return json_of_text(slice_of(name));
}
