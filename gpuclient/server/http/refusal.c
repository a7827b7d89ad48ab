/* Refusing a request, and the error's JSON in each API's form. */
#include "server/internal.h"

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
