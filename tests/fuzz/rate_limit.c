/* The value of a RateLimit header. */
#include "cli/hub/retry.h"
#include "fuzz/fuzz.h"

#include <stdlib.h>

void fuzz_one(slice input) {
    char *value = strndup(input.data, input.size);
    uint64_t seconds = parse_rate_limit(value);
    if (seconds) CHECK(strstr(value, "r=0") && strstr(value, "t="));
    free(value);
}
