#include "base/meter.h"

static _Thread_local meter *current;

meter *meter_switch(meter *m) {
    meter *previous = current;
    current = m;
    return previous;
}

bool meter_take(uint64_t bytes) {
    meter *m = current;
    if (!m) return true;
    while (!m->is_spent && bytes > m->limit_bytes - m->used_bytes) {
        if (!m->raise_limit(m)) m->is_spent = true;
    }
    if (m->is_spent) return false;
    m->used_bytes += bytes;
    return true;
}

void meter_give_back(uint64_t bytes) {
    if (current) current->used_bytes -= MIN(bytes, current->used_bytes);
}

bool meter_is_spent(void) {
    return current && current->is_spent;
}
