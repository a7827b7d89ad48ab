/* Responses and their bodies, and the errors of every API. */
#include "server/internal.h"
#include "text/chat/chat.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool refuse_with(exchange *x, unsigned status, const char *format, ...) {
    if (x->refusal) return false;
    x->refusal = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(x->cause.message, sizeof x->cause.message, format, arguments);
    va_end(arguments);
    return false;
}

bool refuse_for_memory(exchange *x) {
    return refuse_with(x, MHD_HTTP_INTERNAL_SERVER_ERROR, "out of memory");
}

static const char *error_type(unsigned status) {
    switch (status) {
    case MHD_HTTP_UNAUTHORIZED:
        return "authentication_error";
    case MHD_HTTP_FORBIDDEN:
        return "permission_error";
    case MHD_HTTP_NOT_FOUND:
        return "not_found_error";
    case MHD_HTTP_CONTENT_TOO_LARGE:
        return "request_too_large";
    case MHD_HTTP_INTERNAL_SERVER_ERROR:
        return "server_error";
    case MHD_HTTP_NOT_IMPLEMENTED:
        return "not_supported_error";
    case MHD_HTTP_SERVICE_UNAVAILABLE:
        return "unavailable_error";
    default:
        return "invalid_request_error";
    }
}

/* Agents look for their own vendor's wording of this error, to know that they should compact the conversation. */
static json_t *describe_overflow(const exchange *x, bool is_anthropic) {
    uint32_t context = x->model->plan->model.context;
    json_t *message = is_anthropic
                          ? json_sprintf("prompt is too long: %zu tokens > %u maximum", x->overflow_tokens, context - 1)
                          : name_json(x->cause.message);
    return json_pack("{si so ss sI sI}", "code", (int)x->refusal, "message", message, "type",
                     "exceed_context_size_error", "n_prompt_tokens", (json_int_t)x->overflow_tokens, "n_ctx",
                     (json_int_t)context);
}

json_t *describe_refusal(const exchange *x) {
    bool is_anthropic = strncmp(x->path, "/v1/messages", strlen("/v1/messages")) == 0;
    json_t *fault = x->overflow_tokens ? describe_overflow(x, is_anthropic)
                                       : json_pack("{si so ss}", "code", (int)x->refusal, "message",
                                                   name_json(x->cause.message), "type", error_type(x->refusal));
    return json_pack("{ss* so}", "type", is_anthropic ? "error" : NULL, "error", fault);
}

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
