/* Responses that are sent whole, and the errors of every API. */
#include "chat/chat.h"
#include "server/state.h"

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

/* Agents match these words, each its own vendor's, to know that they should compact. */
static json_t *describe_overflow(const exchange *x, bool is_anthropic) {
    uint32_t context = x->config->plan->model.context;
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
    if (!text->failed) x->response = MHD_create_response_from_buffer(text->size, text->data, MHD_RESPMEM_MUST_FREE);
    if (x->response) {
        MHD_add_response_header(x->response, MHD_HTTP_HEADER_CONTENT_TYPE, content_type);
    } else {
        buffer_free(text);
        refuse_for_memory(x);
    }
}

json_t *text_json(const buffer *text) {
    return text->failed ? NULL : json_of_text((slice){text->data, text->size});
}

json_t *name_json(const char *name) {
    return json_of_text(slice_of(name));
}
