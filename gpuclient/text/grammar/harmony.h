/* The markers of Harmony, the format of gpt-oss. A turn is several messages, and a prompt ends with HARMONY_NEXT:
 *
 *     <|channel|>analysis<|message|>THOUGHT<|end|>
 *     <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
 *
 * What comes before <|message|> is a header. Its channel and its recipient come in either order. The content is on the
 * channel `final`, and text before a call on `commentary`. */
#pragma once

#define HARMONY_START "<|start|>"
#define HARMONY_CHANNEL "<|channel|>"
#define HARMONY_CONSTRAIN "<|constrain|>"
#define HARMONY_MESSAGE "<|message|>"
#define HARMONY_END "<|end|>"
#define HARMONY_NEXT HARMONY_START "assistant"
#define HARMONY_RECIPIENT "to="
#define HARMONY_NAMESPACE "functions."

/* Patterns, for the headers that a grammar allows. */
#define HARMONY_BEFORE_JSON "( ?<\\|constrain\\|>json| json)?<\\|message\\|>$"
#define HARMONY_BEFORE_VALUE "^<\\|channel\\|>final" HARMONY_BEFORE_JSON
#define HARMONY_BEFORE_RECIPIENT "^(<\\|channel\\|>commentary)?$"
#define HARMONY_AFTER_RECIPIENT "^(<\\|channel\\|>commentary)?" HARMONY_BEFORE_JSON
