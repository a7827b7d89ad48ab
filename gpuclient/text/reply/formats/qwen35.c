/* Qwen3.5, Qwen3.6 and Qwen3-Coder. */
#include "text/reply/dialect.h"

const dialect qwen35_dialect = {
    .name = "qwen3.5",
    .calls.body = BODY_TAGGED,
    .calls.call_open = "<tool_call>\n",
    .calls.name_open = "<function=",
    .calls.name_close = ">\n",
    .calls.key_open = "<parameter=",
    .calls.key_close = ">",
    .calls.value_open = "\n",
    .calls.value_close = "\n</parameter>\n",
    .calls.body_close = "</function>\n",
    .calls.call_close = "</tool_call>",
    .calls.separator = "\n",
    .template_hints = {"<tool_call>", "<parameter="},
    THINK_TAGS,
    .forced_close = "\n</think>\n\n",
};
