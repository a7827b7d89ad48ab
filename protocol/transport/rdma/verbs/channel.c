/* Messages over a connected link. The same at both ends. */
#include "transport/rdma/verbs/link.h"

#include <errno.h>
#include <sys/eventfd.h>

#define PROBE_EVERY_NS (4 * NS_PER_SECOND)
#define LAST_WORDS_NS (2 * NS_PER_SECOND)

static bool end_link(rdma_link *k, const error *why) {
    if (!k->has_ended) k->why_ended = *why;
    k->has_ended = true;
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

/* False when there were none. After the first failure the rest mean nothing. */
static bool take_completions(rdma_link *k) {
    bool has_any = false;
    error why;
    for (struct ibv_wc done; !k->has_ended; has_any = true) {
        int count = ibv_poll_cq(k->completions, 1, &done);
        if (!count) break;
        if ((count > 0 || error_set(&why, "the RDMA device has failed")) && check_completion(&done, &why)) {
            k->arrived += done.wr_id == WORK_NOTE_IN;
            k->delivered += done.wr_id == WORK_NOTE_OUT;
            k->is_probing &= done.wr_id != WORK_PROBE;
            k->is_established = true;
        } else {
            end_link(k, &why);
        }
    }
    return has_any;
}

static void take_events(rdma_link *k) {
    for (cm_event event; events_next(k->events, &event);) {
        k->is_established |= event.type == RDMA_CM_EVENT_ESTABLISHED;
        if (event.type == RDMA_CM_EVENT_ESTABLISHED || event.type == RDMA_CM_EVENT_ADDR_CHANGE) continue;
        error why;
        error_closed(&why);
        take_completions(k); /* the peer's last message may have come since we looked */
        end_link(k, &why);
    }
}

/* A write goes `offset` into the peer's inbox. Only the last work of a message reports its success. */
static bool post(rdma_link *k, work_kind kind, const void *bytes, uint64_t size, uint64_t offset) {
    struct ibv_sge source = {(uintptr_t)bytes, (uint32_t)size, k->outbox.registered->lkey};
    struct ibv_send_wr *refused, work = {.wr_id = kind,
                                         .sg_list = &source,
                                         .num_sge = size > 0,
                                         .opcode = kind == WORK_NOTE_OUT ? IBV_WR_SEND : IBV_WR_RDMA_WRITE,
                                         .send_flags = kind == WORK_WRITE ? 0 : IBV_SEND_SIGNALED,
                                         .wr.rdma = {k->peer_address + offset, k->peer_key}};
    if (!(errno = ibv_post_send(k->id->qp, &work, &refused))) return true;
    error why;
    error_from_errno(&why, "the connection was closed");
    take_completions(k); /* which may know better why */
    return end_link(k, &why);
}

/* An idle link tells nothing of a host that has gone, so an empty write asks. The peer's device answers it, which
 * spares a peer that is only suspended. */
static void probe_host(rdma_link *k) {
    if (k->is_established && !k->is_probing) k->is_probing = post(k, WORK_PROBE, NULL, 0, 0);
}

static void sleep_until_news(rdma_link *k, int wait_ms) {
    ibv_req_notify_cq(k->completions, 0);
    if (take_completions(k)) return;
    enum { BELL, EVENTS, WAKE };
    struct pollfd fds[] = {
        [BELL] = {k->bell->fd, POLLIN}, [EVENTS] = {k->events->fd, POLLIN}, [WAKE] = {k->wake_fd, POLLIN}};
    if (poll(fds, COUNT_OF(fds), wait_ms) <= 0) return;
    struct ibv_cq *rung;
    void *context;
    if (fds[BELL].revents && ibv_get_cq_event(k->bell, &rung, &context) == 0) ibv_ack_cq_events(rung, 1);
    if (fds[EVENTS].revents) take_events(k);
    if (fds[WAKE].revents) eventfd_read(k->wake_fd, &(eventfd_t){0});
}

typedef bool condition(const rdma_link *k);

static bool wait_until(rdma_link *k, condition *is_met, uint64_t deadline_ns, error *err) {
    countdown left = countdown_until(deadline_ns);
    uint64_t probe_ns = left.last_turn_ns + PROBE_EVERY_NS;
    for (spinner wait = {0};;) {
        take_completions(k);
        if (is_met(k)) return true;
        if (k->has_ended) return error_set(err, "%s", k->why_ended.message);
        if (k->is_established && !k->base.sleeps_at_once && spinner_turn(&wait)) continue;
        int wait_ms = countdown_turn_ms(&left);
        if (!wait_ms) return error_late(err);
        if (clock_now_ns() >= probe_ns) {
            probe_host(k);
            probe_ns = clock_now_ns() + PROBE_EVERY_NS;
        }
        sleep_until_news(k, MIN(wait_ms, (int)(PROBE_EVERY_NS / NS_PER_MS)));
    }
}

/* The peer's device frees an outbox slot, whatever its program does. So this holds at once on a sound link. */
static bool can_send(const rdma_link *k) {
    return k->is_interrupted || (!k->has_ended && k->is_established && k->sent - k->delivered < CHANNEL_DEPTH);
}

static bool link_send(channel *base, const slice *parts, size_t part_count, error *err) {
    rdma_link *k = (rdma_link *)base;
    uint64_t size;
    if (!message_measure(parts, part_count, k->limit, &size, err)) return false;
    if (k->sent - k->peer_released >= CHANNEL_SLOTS) return error_not_reading(err);
    if (!wait_until(k, can_send, clock_now_ns() + PEER_SILENCE_MS * NS_PER_MS, err)) return false;
    if (k->is_interrupted) return error_closed(err);

    uint8_t *slot = k->outbox.memory.data + PAGE_BYTES + k->sent % CHANNEL_DEPTH * k->slot_bytes;
    uint64_t offset = k->sent % CHANNEL_SLOTS * k->slot_bytes;
    note *out = &((note_page *)k->outbox.memory.data)->out[k->sent++ % CHANNEL_DEPTH];
    message_gather(slot, parts, part_count);
    *out = (note){size, k->released};
    bool ok = true;
    for (uint64_t at = 0; ok && at < size; at += WRITE_BYTES) {
        ok = post(k, WORK_WRITE, slot + at, MIN(size - at, WRITE_BYTES), offset + at);
    }
    return (ok && post(k, WORK_NOTE_OUT, out, sizeof *out, 0)) || error_set(err, "%s", k->why_ended.message);
}

static bool can_receive(const rdma_link *k) {
    return k->is_interrupted || k->arrived > k->taken;
}

static bool link_receive(channel *base, slice *message, uint64_t deadline_ns, error *err) {
    rdma_link *k = (rdma_link *)base;
    /* This fails only on a link that has ended, which the wait finds out. */
    if (k->released < k->taken) link_expect_note(k, k->released++);
    if (!wait_until(k, can_receive, deadline_ns, err)) return false;
    if (k->is_interrupted) return error_closed(err);

    uint64_t slot = k->taken++ % CHANNEL_SLOTS;
    note in = ((const note_page *)k->outbox.memory.data)->in[slot];
    if (in.size > k->limit) return error_too_long(err, k->limit);
    if (in.released < k->peer_released || in.released > k->sent) return error_malformed(err);
    k->peer_released = in.released;
    *message = (slice){(const char *)k->inbox.memory.data + slot * k->slot_bytes, in.size};
    return true;
}

static void link_interrupt(channel *base) {
    rdma_link *k = (rdma_link *)base;
    k->is_interrupted = true;
    eventfd_write(k->wake_fd, 1);
}

static bool has_delivered_all(const rdma_link *k) {
    return k->delivered == k->sent;
}

static void link_close(channel *base) {
    rdma_link *k = (rdma_link *)base;
    error ignored;
    wait_until(k, has_delivered_all, clock_now_ns() + LAST_WORDS_NS, &ignored);
    rdma_disconnect(k->id);
    link_destroy(k);
}

const channel_kind rdma_channel_kind = {link_close, link_send, link_receive, link_interrupt};
