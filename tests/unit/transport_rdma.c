/* Peers of our own that break the rules of rdma://, by posting work on a connected link's queue pair. */
#include "transport/rdma/verbs/link.h"
#include "unit/link_pair.h"

static uint8_t *outbox_slot(const rdma_link *link) {
    return link->outbox.memory.data + PAGE_BYTES;
}

/* With the first bytes of the outbox's first slot. */
static void post(rdma_link *link, enum ibv_wr_opcode opcode, uint32_t size, uint64_t address, uint32_t key) {
    struct ibv_sge bytes = {.addr = (uintptr_t)outbox_slot(link), .length = size, .lkey = link->outbox.mr->lkey};
    struct ibv_send_wr work = {
        .wr_id = WORK_PROBE,
        .sg_list = &bytes,
        .num_sge = 1,
        .opcode = opcode,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {.remote_addr = address, .rkey = key},
    };
    struct ibv_send_wr *refused;
    CHECK_EQ(ibv_post_send(link->id->qp, &work, &refused), 0);
}

/* Two channels of one listener. The second, which is returned in `p`, keeps to the rules. */
static void open_two(link_pair *p, channel **ends) {
    pair_open(p, rdma_prefix(), &our_key);
    check_round_trip(p->client, p->daemon, "first");
    ends[0] = p->client;
    ends[1] = p->daemon;
    pair_connect(p);
}

static void close_two(link_pair *p, channel **ends) {
    check_round_trip(p->client, p->daemon, "unharmed");
    channel_close(ends[0]);
    channel_close(ends[1]);
    pair_close(p);
}

TEST(a_bad_note_from_either_end_ends_that_connection_only) {
    static const struct {
        note sent;
        uint32_t size;
        const char *words;
    } cases[] = {
        {{MESSAGE_LIMIT + 1}, sizeof(note), "longer than the limit"},
        {{UINT64_MAX}, sizeof(note), "longer than the limit"},
        {{1, 2}, sizeof(note), "malformed"},
        {{1}, sizeof(note) - 1, "malformed"},
        {{1}, sizeof(note) + 1, "malformed"},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        test_context("case %zu", i);
        link_pair p;
        channel *ends[2];
        open_two(&p, ends);
        rdma_link *rogue = (rdma_link *)ends[i % 2];
        memcpy(outbox_slot(rogue), &cases[i / 2].sent, sizeof(note));
        post(rogue, IBV_WR_SEND, cases[i / 2].size, 0, 0);
        error err;
        CHECK(!channel_receive(ends[1 - i % 2], &(slice){0}, patiently(), &err));
        CHECK_CONTAINS(err.message, cases[i / 2].words);
        close_two(&p, ends);
    }
}

TEST(notes_without_credit_end_the_connection) {
    link_pair p;
    channel *ends[2];
    open_two(&p, ends);
    rdma_link *rogue = (rdma_link *)ends[0];
    memset(outbox_slot(rogue), 0, sizeof(note));
    for (int i = 0; i < CHANNEL_SLOTS; i++) post(rogue, IBV_WR_SEND, sizeof(note), 0, 0);
    check_ends_with(ends[0], "RNR");
    close_two(&p, ends);
}

TEST(a_client_can_write_its_own_inbox_and_reach_nothing_else) {
    enum { PAST_THE_INBOX, THE_OUTBOX, ANOTHER_CLIENTS_INBOX, CASE_COUNT };
    for (int i = 0; i < CASE_COUNT; i++) {
        test_context("case %d", i);
        link_pair p;
        channel *ends[2];
        open_two(&p, ends);
        rdma_link *rogue = (rdma_link *)ends[0],
                  *daemon = (rdma_link *)(i == ANOTHER_CLIENTS_INBOX ? p.daemon : ends[1]);
        const registered_region *target = i == THE_OUTBOX ? &daemon->outbox : &daemon->inbox;
        const uint8_t *last = target->memory.data + target->memory.bytes - 1;
        memset(outbox_slot(rogue), 0xff, 2);
        post(rogue, IBV_WR_RDMA_WRITE, i == PAST_THE_INBOX ? 2 : 1, (uintptr_t)last, target->mr->rkey);
        check_ends_with(ends[0], "remote access error");
        CHECK_EQ(*last, 0);
        close_two(&p, ends);
    }
}

/* A queue pair that is reset drops every packet and tells nobody, as a host does that has lost its power. */
TEST(an_idle_daemon_finds_a_dead_host_and_spares_a_suspended_client) {
    link_pair p;
    channel *ends[2];
    open_two(&p, ends);
    struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
    rdma_link *dead = (rdma_link *)ends[0];
    CHECK_EQ(ibv_modify_qp(dead->id->qp, &reset, IBV_QP_STATE), 0);
    CHECK_EQ(pthread_create(&p.thread, NULL, echo_until_closed, p.daemon), 0);
    check_ends_with(ends[1], "host does not answer");

    slice message = slice_of("awake");
    error err;
    CHECK_OK(channel_send(p.client, &message, 1, &err) && channel_receive(p.client, &message, patiently(), &err), err);
    CHECK(slice_is(message, "awake"));
    channel_interrupt(p.daemon);
    pthread_join(p.thread, NULL);
    channel_close(ends[0]);
    channel_close(ends[1]);
    pair_close(&p);
}

/* Straight to the second request, which a real client with another key never takes. */
TEST(a_wrong_answer_gets_no_connection) {
    link_pair p;
    pair_open(&p, rdma_prefix(), &our_key);
    error err;
    rdma_link *link = link_create(&err);
    CHECK_OK(link, err);
    CHECK_EQ(rdma_create_id(NULL, &link->id, NULL, RDMA_PS_TCP),
             0); /* without a channel, each call waits for its event */
    CHECK_EQ(rdma_resolve_addr(link->id, NULL, rdma_get_peer_addr(((rdma_link *)p.client)->id), PEER_SILENCE_MS), 0);
    CHECK_EQ(rdma_resolve_route(link->id, PEER_SILENCE_MS), 0);
    CHECK_OK(link_create_queues(link, 0, &err), err);
    handshake_request forged = handshake_answer(&other_key, &(handshake_reply){.challenge = 1}, 0, 0);
    struct rdma_conn_param params = link_connection_params(&forged, sizeof forged);
    CHECK(rdma_connect(link->id, &params) != 0);
    CHECK_EQ(link->id->event->event, RDMA_CM_EVENT_REJECTED);
    const handshake_reply *reply = link->id->event->param.conn.private_data;
    CHECK(reply->head.code == HANDSHAKE_REFUSED && !reply->inbox_address && !reply->inbox_key);
    link_destroy(link);
    check_round_trip(p.client, p.daemon, "unharmed");
    pair_close(&p);
}
