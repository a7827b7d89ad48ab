/* Creates and destroys a link's resources on the device. */
#include "transport/rdma/verbs/link.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* A packet is resent RESENDS times, 4.096 us << 18 or about a second apart, before its peer counts as gone. Soft-RoCE
 * would take 7 resends to mean no end. */
enum { ACK_TIMEOUT_SHIFT = 18, RESENDS = 6 };

struct rdma_event_channel *events_open(error *err) {
    if (sodium_init() < 0) {
        error_set(err, "libsodium could not start");
        return NULL;
    }
    struct rdma_event_channel *events = rdma_create_event_channel();
    if (events) {
        fcntl(events->fd, F_SETFL, O_NONBLOCK);
    } else if (errno == ENODEV || errno == ENOENT) {
        error_set(err, "this machine has no RDMA device, or lacks its driver or the module rdma_ucm");
    } else {
        error_from_errno(err, "opening the RDMA connection manager");
    }
    return events;
}

/* The event is copied and acknowledged at once, since an unacknowledged one blocks whoever destroys or migrates its id.
 */
bool events_next(struct rdma_event_channel *events, cm_event *out) {
    struct rdma_cm_event *event;
    if (rdma_get_cm_event(events, &event)) return false;
    const struct rdma_conn_param *from = &event->param.conn;
    *out = (cm_event){.type = event->event, .status = event->status, .id = event->id};
    if (from->private_data) {
        out->size = MIN(sizeof out->private_data, (size_t)from->private_data_len);
        memcpy(out->private_data, from->private_data, out->size);
    }
    rdma_ack_cm_event(event);
    return true;
}

rdma_link *link_create(error *err) {
    rdma_link *link = alloc_zeroed(sizeof *link, err);
    if (!link) return NULL;
    link->base = (channel){.ops = &rdma_channel_ops, .experts_fd = -1};
    link->wake_fd = eventfd(0, EFD_CLOEXEC);
    if (link->wake_fd < 0) {
        error_from_errno(err, "creating an eventfd");
        goto fail;
    }
    link->events = events_open(err);
    if (!link->events) goto fail;
    return link;

fail:
    link_destroy(link);
    return NULL;
}

static void deregister(registered_region *r) {
    if (r->mr) ibv_dereg_mr(r->mr);
    region_unmap(&r->memory);
}

void link_destroy(rdma_link *link) {
    if (!link) return;
    if (link->id && link->id->qp) rdma_destroy_qp(link->id);
    deregister(&link->inbox);
    deregister(&link->outbox);
    if (link->completions) ibv_destroy_cq(link->completions);
    if (link->completion_channel) ibv_destroy_comp_channel(link->completion_channel);
    if (link->domain) ibv_dealloc_pd(link->domain);
    if (link->id) rdma_destroy_id(link->id);
    if (link->events) rdma_destroy_event_channel(link->events);
    if (link->wake_fd >= 0) close(link->wake_fd);
    free(link);
}

static bool map_and_register(const rdma_link *link, registered_region *r, uint64_t bytes, unsigned access, error *err) {
    if (!region_map_private(&r->memory, bytes, err)) return false;
    r->mr = ibv_reg_mr(link->domain, r->memory.data, bytes, access);
    return r->mr || error_from_locking(err, bytes);
}

static bool take_memory(rdma_link *link, error *err) {
    uint64_t in_bytes = CHANNEL_SLOTS * link->slot_bytes, out_bytes = PAGE_BYTES + CHANNEL_DEPTH * link->slot_bytes;
    if (!host_check_memory(in_bytes + out_bytes, err) ||
        !map_and_register(link, &link->inbox, in_bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, err) ||
        !map_and_register(link, &link->outbox, out_bytes, IBV_ACCESS_LOCAL_WRITE, err)) {
        return error_prefix(err, "an RDMA connection takes %s", size_format(in_bytes + out_bytes).text);
    }
    for (uint64_t i = 0; i < CHANNEL_SLOTS; i++) {
        if (!link_expect_note(link, i)) return error_from_errno(err, "posting a receive");
    }
    return true;
}

static bool create_completion_queue(rdma_link *link, int entry_count) {
    struct ibv_context *device = link->id->verbs;
    link->domain = ibv_alloc_pd(device);
    if (!link->domain) return false;
    link->completion_channel = ibv_create_comp_channel(device);
    if (!link->completion_channel || fcntl(link->completion_channel->fd, F_SETFL, O_NONBLOCK)) return false;
    link->completions = ibv_create_cq(device, entry_count, NULL, link->completion_channel, 0);
    return link->completions != NULL;
}

bool link_create_queues(rdma_link *link, uint64_t message_limit, error *err) {
    link->limit = message_limit;
    link->slot_bytes = ROUND_UP(message_limit, PAGE_BYTES);
    /* Room for each message's writes and note, and for a probe: an overrun would be fatal. */
    uint32_t send_count = CHANNEL_DEPTH * ((uint32_t)DIVIDE_UP(message_limit, WRITE_BYTES) + 1) + 1;
    if (!create_completion_queue(link, (int)send_count + CHANNEL_SLOTS)) {
        return error_from_errno(err, "creating an RDMA completion queue");
    }
    struct ibv_qp_init_attr attributes = {
        .send_cq = link->completions,
        .recv_cq = link->completions,
        .cap = {.max_send_wr = send_count, .max_recv_wr = CHANNEL_SLOTS, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
    };
    if (rdma_create_qp(link->id, link->domain, &attributes)) {
        return error_from_errno(err, "creating an RDMA queue pair");
    }
    /* This fails on iWARP, which has no such setting and needs none. */
    rdma_set_option(link->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ACK_TIMEOUT_SHIFT}, 1);
    return !message_limit || take_memory(link, err);
}

/* The fields left at 0 allow no RDMA reads, and no retries when the receiver is not ready: a peer that sends without
 * credit loses its connection. */
struct rdma_conn_param link_connection_params(const void *private_data, uint8_t size) {
    return (struct rdma_conn_param){.private_data = private_data, .private_data_len = size, .retry_count = RESENDS};
}

bool link_expect_note(rdma_link *link, uint64_t number) {
    note_page *notes = (note_page *)link->outbox.memory.data;
    struct ibv_sge target = {
        .addr = (uintptr_t)&notes->in[number % CHANNEL_SLOTS],
        .length = sizeof(note),
        .lkey = link->outbox.mr->lkey,
    };
    struct ibv_recv_wr work = {.wr_id = WORK_NOTE_IN, .sg_list = &target, .num_sge = 1};
    struct ibv_recv_wr *refused;
    errno = ibv_post_recv(link->id->qp, &work, &refused);
    return !errno;
}
