/* gpt-oss. channels.c reads its messages. */
#include "text/grammar/harmony.h"
#include "text/reply/dialect.h"

const dialect harmony_dialect = {
    .name = "harmony",
    .has_channels = true,
    .calls.body = BODY_MESSAGE,
    .calls.name_open = " " HARMONY_RECIPIENT HARMONY_NAMESPACE,
    .thought_open = HARMONY_CHANNEL "analysis" HARMONY_MESSAGE,
    .thought_close = HARMONY_END,
    .forced_close = HARMONY_END HARMONY_NEXT,
    .forced_answer = HARMONY_CHANNEL "final" HARMONY_MESSAGE,
    .stray_markers = {HARMONY_START, HARMONY_CHANNEL, HARMONY_CONSTRAIN, HARMONY_MESSAGE},
};
