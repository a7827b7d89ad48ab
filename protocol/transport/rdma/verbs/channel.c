/* Messages over a connected link. The same at both ends. */
#include "transport/rdma/verbs/link.h"

#include <errno.h>
#include <sys/eventfd.h>

#define PROBE_EVERY_NS (4 * NS_PER_SECOND)
#define LINGER_NS (2 * NS_PER_SECOND)

static bool end_link(rdma_link *link, const error *why) {
    if (!link->has_ended) link->why_ended = *why;
    link->has_ended = true;
    return false;
}

static bool check_completion(const struct ibv_wc *done, error *err) {
    switch (done->status) {
    case IBV_WC_SUCCESS:
        return done->wr_id != WORK_NOTE_IN || done->byte_len == sizeof(note) || error_malformed(err);
    case IBV_WC_LOC_QP_OP_ERR: /* as Soft-RoCE reports too long a note */
    case IBV_WC_LOC_LEN_ERR:
        return error_malformed(err);
    case IBV_WC_WR_FLUSH_ERR:
        return error_closed(err);
    case IBV_WC_RETRY_EXC_ERR:
        return error_set(err, "the connection was closed: the peer's host does not answer");
    default:
        return error_set(err, "the connection was closed: %s", ibv_wc_status_str(done->status));
    }
}

static void count_completion(rdma_link *link, const struct ibv_wc *done) {
    if (done->wr_id == WORK_NOTE_IN) link->arrived++;
    if (done->wr_id == WORK_NOTE_OUT) link->delivered++;
    if (done->wr_id == WORK_PROBE) link->is_probing = false;
    link->is_established = true;
}

/* False when there were no completions. It stops at the first failed one, after which the rest mean nothing. */
static bool take_completions(rdma_link *link) {
    bool has_any = false;
    while (!link->has_ended) {
        struct ibv_wc done;
        int count = ibv_poll_cq(link->completions, 1, &done);
        if (!count) break;
        has_any = true;
        error why;
        bool ok = count > 0 ? check_completion(&done, &why) : error_set(&why, "the RDMA device has failed");
        if (ok) {
            count_completion(link, &done);
        } else {
            end_link(link, &why);
        }
    }
    return has_any;
}

static void take_events(rdma_link *link) {
    cm_event event;
    while (events_next(link->events, &event)) {
        if (event.type == RDMA_CM_EVENT_ESTABLISHED) link->is_established = true;
        if (event.type == RDMA_CM_EVENT_ESTABLISHED || event.type == RDMA_CM_EVENT_ADDR_CHANGE) continue;
        error why;
        error_closed(&why);
        take_completions(link); /* the peer's last message may have come since we looked */
        end_link(link, &why);
    }
}

/* A write lands at `offset` in the peer's inbox. Of a message's work requests only the last, its note, is signalled. */
static bool post(rdma_link *link, work_type type, const void *bytes, uint64_t size, uint64_t offset) {
    struct ibv_sge source = {.addr = (uintptr_t)bytes, .length = (uint32_t)size, .lkey = link->outbox.mr->lkey};
    struct ibv_send_wr work = {
        .wr_id = type,
        .sg_list = &source,
        .num_sge = size > 0,
        .opcode = type == WORK_NOTE_OUT ? IBV_WR_SEND : IBV_WR_RDMA_WRITE,
        .send_flags = type == WORK_WRITE ? 0 : IBV_SEND_SIGNALED,
        .wr.rdma = {.remote_addr = link->peer_address + offset, .rkey = link->peer_key},
    };
    struct ibv_send_wr *refused;
    errno = ibv_post_send(link->id->qp, &work, &refused);
    if (!errno) return true;
    error why;
    error_from_errno(&why, "the connection was closed");
    take_completions(link); /* a failed completion names the cause better */
    return end_link(link, &why);
}

/* An idle link shows no sign of a host that has gone, so an empty write tests it. The peer's device answers, and not
 * its program, so a peer that is only suspended passes. */
static void probe_host(rdma_link *link) {
    if (link->is_established && !link->is_probing) link->is_probing = post(link, WORK_PROBE, NULL, 0, 0);
}

static void sleep_until_woken(rdma_link *link, int wait_ms) {
    ibv_req_notify_cq(link->completions, 0);
    if (take_completions(link)) return;
    enum { COMPLETIONS, EVENTS, WAKE };
    struct pollfd fds[] = {
        [COMPLETIONS] = {.fd = link->completion_channel->fd, .events = POLLIN},
        [EVENTS] = {.fd = link->events->fd, .events = POLLIN},
        [WAKE] = {.fd = link->wake_fd, .events = POLLIN},
    };
    if (poll(fds, COUNT_OF(fds), wait_ms) <= 0) return;
    struct ibv_cq *notified;
    void *context;
    if (fds[COMPLETIONS].revents && ibv_get_cq_event(link->completion_channel, &notified, &context) == 0) {
        ibv_ack_cq_events(notified, 1);
    }
    if (fds[EVENTS].revents) take_events(link);
    if (fds[WAKE].revents) eventfd_read(link->wake_fd, &(eventfd_t){0});
}

typedef bool condition(const rdma_link *link);

static bool wait_until(rdma_link *link, condition *is_met, uint64_t deadline_ns, error *err) {
    countdown left = countdown_until(deadline_ns);
    uint64_t probe_ns = left.last_turn_ns + PROBE_EVERY_NS;
    for (spinner wait = {0};;) {
        take_completions(link);
        if (is_met(link)) return true;
        if (link->has_ended) return error_set(err, "%s", link->why_ended.message);
        if (link->is_established && !link->base.sleeps_at_once && spinner_turn(&wait)) continue;
        int wait_ms = countdown_turn_ms(&left);
        if (!wait_ms) return error_late(err);
        if (clock_now_ns() >= probe_ns) {
            probe_host(link);
            probe_ns = clock_now_ns() + PROBE_EVERY_NS;
        }
        sleep_until_woken(link, MIN(wait_ms, (int)(PROBE_EVERY_NS / NS_PER_MS)));
    }
}

/* The peer's device frees an outbox slot by acknowledging it, whatever the peer's program does. So on a working link
 * this holds almost at once. */
static bool can_send(const rdma_link *link) {
    return link->is_interrupted ||
           (!link->has_ended && link->is_established && link->sent - link->delivered < CHANNEL_DEPTH);
}

static bool link_send(channel *base, const slice *parts, size_t part_count, error *err) {
    rdma_link *link = (rdma_link *)base;
    uint64_t size;
    if (!message_measure(parts, part_count, link->limit, &size, err)) return false;
    if (link->sent - link->peer_released >= CHANNEL_SLOTS) return error_not_reading(err);
    if (!wait_until(link, can_send, clock_now_ns() + PEER_SILENCE_MS * NS_PER_MS, err)) return false;
    if (link->is_interrupted) return error_closed(err);

    uint8_t *slot = link->outbox.memory.data + PAGE_BYTES + link->sent % CHANNEL_DEPTH * link->slot_bytes;
    uint64_t offset = link->sent % CHANNEL_SLOTS * link->slot_bytes;
    note *out = &((note_page *)link->outbox.memory.data)->out[link->sent % CHANNEL_DEPTH];
    link->sent++;
    message_gather(slot, parts, part_count);
    *out = (note){.size = size, .released = link->released};
    bool ok = true;
    for (uint64_t at = 0; ok && at < size; at += WRITE_BYTES) {
        ok = post(link, WORK_WRITE, slot + at, MIN(size - at, WRITE_BYTES), offset + at);
    }
    return (ok && post(link, WORK_NOTE_OUT, out, sizeof *out, 0)) || error_set(err, "%s", link->why_ended.message);
}

static bool can_receive(const rdma_link *link) {
    return link->is_interrupted || link->arrived > link->taken;
}

static bool link_receive(channel *base, slice *message, uint64_t deadline_ns, error *err) {
    rdma_link *link = (rdma_link *)base;
    if (link->released < link->taken) {
        link_expect_note(link, link->released); /* fails only on a link that has ended, which the wait finds out */
        link->released++;
    }
    if (!wait_until(link, can_receive, deadline_ns, err)) return false;
    if (link->is_interrupted) return error_closed(err);

    uint64_t slot = link->taken++ % CHANNEL_SLOTS;
    note in = ((const note_page *)link->outbox.memory.data)->in[slot];
    if (in.size > link->limit) return error_too_long(err, link->limit);
    if (in.released < link->peer_released || in.released > link->sent) return error_malformed(err);
    link->peer_released = in.released;
    *message = (slice){(const char *)link->inbox.memory.data + slot * link->slot_bytes, in.size};
    return true;
}

static void link_interrupt(channel *base) {
    rdma_link *link = (rdma_link *)base;
    link->is_interrupted = true;
    eventfd_write(link->wake_fd, 1);
}

static bool has_delivered_all(const rdma_link *link) {
    return link->delivered == link->sent;
}

static void link_close(channel *base) {
    rdma_link *link = (rdma_link *)base;
    error ignored;
    wait_until(link, has_delivered_all, clock_now_ns() + LINGER_NS, &ignored);
    rdma_disconnect(link->id);
    link_destroy(link);
}

const channel_ops rdma_channel_ops = {
    .close = link_close,
    .send = link_send,
    .receive = link_receive,
    .interrupt = link_interrupt,
};
