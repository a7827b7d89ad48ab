/* For LD_PRELOAD: makes nanosleep return at once, so that a test of minutes of waiting takes none. */
#include <time.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the names in <time.h> are reserved
int nanosleep(const struct timespec *duration, struct timespec *left) {
    (void)duration;
    (void)left;
    return 0;
}
