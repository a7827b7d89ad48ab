/* Granite 3. Its templates ask for calls, but print none. */
#include "text/reply/dialect.h"

const dialect granite_dialect = {
    .name = "granite",
    .calls.body = BODY_ENVELOPE,
    .calls.group_open = "<|tool_call|>",
    .calls.alias = "<tool_call>",
    .calls.is_list = true,
    .calls.arguments_key = "arguments",
    .calls.separator = ",",
    .template_hints = {"<|tool_call|>", "<|start_of_role|>"},
    THINK_TAGS,
    .thought_switch = "<think></think>",
    .forced_close = "</think>",
    .content_open = "<response>",
    .content_close = "</response>",
    .stray_markers = {"<|tool_call|>"},
};
