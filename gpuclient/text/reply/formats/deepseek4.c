/* DeepSeek V4. */
#include "text/reply/formats/dsml.h"

const dialect deepseek4_dialect = DSML_DIALECT("deepseek4", "", "tool_calls");
