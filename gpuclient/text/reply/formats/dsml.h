/* DSML, DeepSeek's markup from V3.2 on. Its versions differ in the name of the outer tag, and in a space. */
#pragma once

#include "text/reply/dialect.h"

#define DSML_DIALECT(own_name, space, group)                                                                           \
    {                                                                                                                  \
        .name = (own_name), .calls.body = BODY_TAGGED, .calls.group_open = "\n\n<｜DSML｜" space group ">\n",          \
        .calls.name_open = "<｜DSML｜" space "invoke name=\"", .calls.name_close = "\">\n",                            \
        .calls.key_open = "<｜DSML｜" space "parameter name=\"", .calls.key_close = "\"",                              \
        .calls.value_open = " string=\"true\">", .calls.json_open = " string=\"false\">",                              \
        .calls.value_close = "</｜DSML｜" space "parameter>\n", .calls.body_close = "</｜DSML｜" space "invoke>\n",    \
        .calls.separator = "", .calls.group_close = "</｜DSML｜" space group ">", THINK_TAGS,                          \
        .forced_close = "</think>",                                                                                    \
    }
