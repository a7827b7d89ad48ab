/* Kimi K2. */
#include "text/reply/dialect.h"

const dialect kimi_dialect = {
    .name = "kimi",
    .calls.body = BODY_OBJECT,
    .calls.group_open = "<|tool_calls_section_begin|>",
    .calls.call_open = "<|tool_call_begin|>",
    .calls.name_open = "functions.",
    .calls.id_open = ":",
    .calls.name_close = "<|tool_call_argument_begin|>",
    .calls.call_close = "<|tool_call_end|>",
    .calls.separator = "",
    .calls.group_close = "<|tool_calls_section_end|>",
    .template_hints = {"tool_declare", "<|im_middle|>"},
    THINK_TAGS,
    .forced_close = "</think>",
};
