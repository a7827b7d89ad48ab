/* GLM-4.7 and later. */
#include "text/reply/dialect.h"

const dialect glm47_dialect = {
    .name = "glm4.7",
    .calls.body = BODY_TAGGED,
    .calls.call_open = "<tool_call>",
    .calls.key_open = "<arg_key>",
    .calls.key_close = "</arg_key>",
    .calls.value_open = "<arg_value>",
    .calls.value_close = "</arg_value>",
    .calls.call_close = "</tool_call>",
    .calls.separator = "",
    .template_hints = {"<tool_call>", "</arg_key><arg_value>"},
    THINK_TAGS,
    .forced_close = "</think>",
};
