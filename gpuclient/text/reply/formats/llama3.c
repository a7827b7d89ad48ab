/* Llama 3.1 to 3.3. No marker opens a call, and the template refuses a turn that has two. */
#include "text/reply/dialect.h"

const dialect llama3_dialect = {
    .name = "llama3",
    .calls.body = BODY_ENVELOPE,
    .calls.alias = "<|python_tag|>",
    .calls.arguments_key = "parameters",
    THINK_TAGS,
    .forced_close = "\n</think>\n\n",
    .stray_markers = {"<|python_tag|>"},
};
