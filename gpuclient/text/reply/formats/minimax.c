/* MiniMax M2. */
#include "text/reply/dialect.h"

const dialect minimax_dialect = {
    .name = "minimax",
    .calls.body = BODY_TAGGED,
    .calls.group_open = "\n<minimax:tool_call>\n",
    .calls.name_open = "<invoke name=\"",
    .calls.name_close = "\">\n",
    .calls.key_open = "<parameter name=\"",
    .calls.key_close = "\">",
    .calls.value_open = "",
    .calls.value_close = "</parameter>\n",
    .calls.body_close = "</invoke>\n",
    .calls.separator = "",
    .calls.group_close = "</minimax:tool_call>",
    THINK_TAGS,
    .forced_close = "\n</think>\n\n",
};
