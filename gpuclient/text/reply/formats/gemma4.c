/* Gemma 4. */
#include "text/reply/dialect.h"

const dialect gemma4_dialect = {
    .name = "gemma4",
    .calls.body = BODY_OBJECT,
    .calls.call_open = "<|tool_call>",
    .calls.name_open = "call:",
    .calls.quote = "<|\"|>",
    .calls.call_close = "<tool_call|>",
    .calls.separator = "",
    .template_hints = {"<|tool_call>", "<|channel>"},
    .thought_open = "<|channel>thought",
    .thought_close = "<channel|>",
    .thought_switch = "<|think|>",
    .forced_close = "\n<channel|>",
    .thinks_anywhere = true,
    .stray_markers = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", "<|\"|>"},
};
