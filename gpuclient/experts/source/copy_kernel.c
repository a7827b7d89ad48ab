#include "experts/source/copy_kernel.h"

void copy_kernel_list(const copy_kernel *k, const uint8_t *const *from, uint32_t count) {
    backend *b = k->backend;
    expert_copy *copies = k->host->copies[COPIES_DEMANDED];
    uint32_t *copy_count = &k->host->copy_counts[COPIES_DEMANDED];
    for (uint32_t i = 0; i < count; i++) copies[i] = (expert_copy){.from = from[i], .to = k->slots[i]};
    *copy_count = count;
    b->copy(b, QUEUE_COPY, k->device->copies[COPIES_DEMANDED], copies, count * sizeof *copies);
    b->copy(b, QUEUE_COPY, &k->device->copy_counts[COPIES_DEMANDED], copy_count, sizeof *copy_count);
}

void copy_kernel_queue(const copy_kernel *k, uint64_t expert_bytes) {
    const backend *b = k->backend;
    op_batch batch = {.ops = b->ops, .context = b->context, .token_count = 1};
    copy_experts_args args = {.on = QUEUE_COPY, .state = k->device, .list = COPIES_DEMANDED, .bytes = expert_bytes};
    b->ops->copy_experts(&batch, &args);
}
