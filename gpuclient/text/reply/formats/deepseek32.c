/* DeepSeek V3.2. */
#include "text/reply/formats/dsml.h"

const dialect deepseek32_dialect = {.name = "deepseek3.2", DSML_DIALECT("", "function_calls")};
