/* DeepSeek V4. */
#include "text/reply/formats/dsml.h"

const dialect deepseek4_dialect = {.name = "deepseek4", DSML_DIALECT("", "tool_calls")};
