/* Where decode's time goes. The ledger lies in device memory and the device keeps it, so it works within a graph. */
#pragma once

#include "ops/layer_rules.h"

typedef enum {
    PART_DENSE,
    PART_ATTENTION,
    PART_HITS,
    PART_COPIES,
    PART_DAEMON,
    PART_SMALL,
    PART_GAPS,
    PART_COUNT
} step_part;

typedef struct {
    uint64_t ns, bytes, charge_count;
} account;

typedef struct {
    uint64_t last_ns;
    account accounts[PART_COUNT];
} ledger;

/* The time since the last charge, and the least that the work in it had to read. */
typedef struct {
    step_part to;
    uint64_t bytes;
    const uint32_t *times; /* multiplies `bytes`; or NULL */

    /* And `key_bytes` for each key that a token sees. */
    uint32_t key_bytes, window, token_count;
    block_choice choice;
    const token_place *places;
} charge;

ARITH void enter_charge(ledger *l, const charge *c, uint64_t now_ns, bool has_read) {
    account *a = &l->accounts[c->to];
    a->ns += now_ns - l->last_ns;
    a->charge_count++;
    l->last_ns = now_ns;
    if (!has_read) return;
    a->bytes += c->bytes * (c->times ? *c->times : 1);
    for (uint32_t t = 0; t < c->token_count; t++) {
        uint32_t position = c->places[t].position;
        a->bytes +=
            (uint64_t)c->key_bytes * (last_key(&c->choice, position) + 1 - first_visible_key(position, c->window));
    }
}
