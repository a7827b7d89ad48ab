/* Which ops may run as links of one kernel. Its blocks do not keep step, so a link must not meet memory that an earlier
 * link touches for another token, unless both only read it. */
#include "cuda/chain.h"

enum { MOST_OPERANDS = 5 };

/* An array that has `row_bytes` for each token, every `stride_bytes`. With a stride of 0 all tokens share one row. */
typedef struct {
    const void *start; /* NULL for none, unless it is `anywhere` */
    uint64_t row_bytes, stride_bytes;
    bool is_written;
} operand;

/* A model's weights are left out, since no op writes them. */
typedef struct {
    operand items[MOST_OPERANDS];
} operand_list;

static const operand anywhere = {.row_bytes = UINTPTR_MAX};

static operand read_words(const void *start, uint64_t count) {
    uint64_t bytes = start ? count * sizeof(uint32_t) : 0;
    return (operand){.start = start, .row_bytes = bytes, .stride_bytes = bytes};
}

static operand written_words(const void *start, uint64_t count) {
    operand words = read_words(start, count);
    words.is_written = true;
    return words;
}

static operand written_packed(activation a) {
    return written_words(a.packed, packed_bytes(a.width) / sizeof(uint32_t));
}

static operand_list operands_of_merge(const merge_args *a, uint64_t token_count) {
    operand outputs = {.start = a->rows, .row_bytes = token_count * a->top_k * a->width * sizeof(float)};
    return (operand_list){{written_words(a->out, a->width), a->rows ? outputs : anywhere,
                           read_words(a->weights, a->top_k), read_words(a->shared, a->width),
                           read_words(a->shared_gate, 1)}};
}

static operand_list operands_of_gate(const gate_args *a) {
    operand up = read_words(a->up, a->out.width);
    up.stride_bytes = a->up_stride * sizeof(float);
    return (operand_list){
        {written_words(a->out.values, a->out.width), written_packed(a->out), read_words(a->gate, a->out.width), up}};
}

static operand_list operands_of(const chain_link *l, uint32_t token_count) {
    switch (l->kind) {
    case LINK_MERGE:
        return operands_of_merge(&l->merge, token_count);
    case LINK_NORM:
        return (operand_list){{written_words(l->norm.out.values, l->norm.out.width), written_packed(l->norm.out),
                               read_words(l->norm.in, l->norm.out.width)}};
    case LINK_ADD_NORM:
        return (operand_list){{written_words(l->add_norm.out, l->add_norm.width),
                               read_words(l->add_norm.base, l->add_norm.width),
                               read_words(l->add_norm.in, l->add_norm.width)}};
    case LINK_GATE:
        return operands_of_gate(&l->gate);
    case LINK_ROUTE:
        return (operand_list){{written_words(l->route.ids, l->route.top_k),
                               written_words(l->route.weights, l->route.top_k),
                               read_words(l->route.logits, l->route.expert_count)}};
    case LINK_WAIT:     /* reads only what dispatch wrote, in an earlier kernel */
    case LINK_DISPATCH: /* these two start when all tokens are done */
    case LINK_PREDICT:
        break;
    }
    return (operand_list){0};
}

static uintptr_t end_of(const operand *o, uint32_t token_count) {
    return (uintptr_t)o->start + (token_count - 1) * o->stride_bytes + o->row_bytes;
}

static bool operands_race(const operand *a, const operand *b, uint32_t token_count) {
    if (!a->is_written && !b->is_written) return false;
    if (a->start == b->start && a->stride_bytes == b->stride_bytes) return false; /* each token keeps to its row */
    return (uintptr_t)a->start < end_of(b, token_count) && (uintptr_t)b->start < end_of(a, token_count);
}

static bool links_race(const chain_link *earlier, const chain_link *later, uint32_t token_count) {
    operand_list a = operands_of(earlier, token_count), b = operands_of(later, token_count);
    for (int i = 0; i < MOST_OPERANDS; i++) {
        for (int j = 0; j < MOST_OPERANDS; j++) {
            if (operands_race(&a.items[i], &b.items[j], token_count)) return true;
        }
    }
    return false;
}

bool chain_may_join(const held_ops *held, const op_batch *batch, const chain_link *link) {
    const op_chain *chain = &held->chain;
    if (chain->link_count == MOST_LINKS || held->batch.halt != batch->halt ||
        held->batch.token_count != batch->token_count) {
        return false;
    }
    for (const chain_link *earlier = chain->links; earlier < chain->links + chain->link_count; earlier++) {
        if (earlier->kind == LINK_WAIT && link->kind == LINK_WAIT) return false; /* no kernel waits twice */
        if (is_placing(earlier->kind) && !is_placing(link->kind)) return false;  /* only one block is left */
        if (batch->token_count > 1 && links_race(earlier, link, batch->token_count)) return false;
    }
    return true;
}
