/* GLM-4.5 and 4.6, which give each tag of a call a line. */
#include "text/reply/dialect.h"

const dialect glm45_dialect = {
    .name = "glm4.5",
    .calls.body = BODY_TAGGED,
    .calls.call_open = "<tool_call>",
    .calls.name_close = "\n",
    .calls.key_open = "<arg_key>",
    .calls.key_close = "</arg_key>\n",
    .calls.value_open = "<arg_value>",
    .calls.value_close = "</arg_value>\n",
    .calls.call_close = "</tool_call>",
    .calls.separator = "\n",
    .template_hints = {"<tool_call>", "</arg_key>\n<arg_value>"},
    THINK_TAGS,
    .forced_open = "\n<think>",
    .forced_close = "</think>\n",
};
