/* Bounds the heap of one piece of work, such as turning a request into a prompt, whichever modules it passes through. A
 * thread starts a meter, and code whose allocations grow with its input reports them; buffers do so by themselves. On a
 * thread with no meter these calls do nothing. */
#pragma once

#include "base/base.h"

typedef struct meter meter;

struct meter {
    uint64_t used_bytes, limit_bytes;
    /* Called when an allocation would pass the limit. It raises the limit, perhaps after a wait, or returns false. */
    bool (*raise_limit)(meter *m);
    bool is_spent; /* once one allocation is refused, all later ones are */
};

/* Makes `m`, which may be NULL, this thread's meter, and returns the previous one. */
meter *meter_switch(meter *m);
/* False when the allocation must fail. */
bool meter_take(uint64_t bytes);
/* For memory that was taken under the same meter. */
void meter_give_back(uint64_t bytes);
bool meter_is_spent(void);
