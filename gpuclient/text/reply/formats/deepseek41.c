/* DeepSeek V4.1. */
#include "text/reply/formats/dsml.h"

const dialect deepseek41_dialect = DSML_DIALECT("deepseek4.1", " ", "calls");
