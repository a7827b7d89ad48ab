/* DeepSeek V4.1. */
#include "text/reply/formats/dsml.h"

const dialect deepseek41_dialect = {.name = "deepseek4.1", DSML_DIALECT(" ", "calls")};
