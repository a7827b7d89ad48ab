/* Qwen3, and the many templates that follow Hermes. */
#include "text/reply/dialect.h"

extern const dialect qwen35_dialect;

const dialect qwen3_dialect = {
    .name = "qwen3",
    .calls.body = BODY_ENVELOPE,
    .calls.call_open = "<tool_call>\n",
    .calls.arguments_key = "arguments",
    .calls.call_close = "\n</tool_call>",
    .calls.separator = "\n",
    .fallback = &qwen35_dialect,
    .template_hints = {"<tool_call>", "\"arguments\""},
    THINK_TAGS,
    .forced_close = "\n</think>\n\n",
};
