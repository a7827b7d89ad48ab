/* DeepSeek V3.2. */
#include "text/reply/formats/dsml.h"

const dialect deepseek32_dialect = DSML_DIALECT("deepseek3.2", "", "function_calls");
