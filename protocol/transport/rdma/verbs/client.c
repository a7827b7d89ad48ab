/* The client's two connection requests; see handshake.h. */
#include "transport/address.h"
#include "transport/rdma/verbs/link.h"

#include <errno.h>

enum { REJECTED_BY_LISTENER = 28 }; /* InfiniBand's "consumer reject" */

typedef struct {
    const shared_key *key;
    struct sockaddr *daemon;
    uint64_t deadline_ns;
    bool is_absent, was_answered;
} attempt;

static bool await_event(const rdma_link *link, cm_event *event, uint64_t deadline_ns, error *err) {
    while (!events_next(link->events, event)) {
        if (!wait_readable(link->events->fd, deadline_ns, err)) return false;
    }
    return true;
}

static bool error_of_route(error *err) {
    if (errno == ENODEV) return error_set(err, "no RDMA device of this machine leads to that address");
    return error_from_errno(err, "finding the way there");
}

static bool await_route(const rdma_link *link, enum rdma_cm_event_type expected, uint64_t deadline_ns, error *err) {
    cm_event event;
    if (!await_event(link, &event, deadline_ns, err)) return error_prefix(err, "finding the way there");
    errno = -event.status;
    return event.type == expected || error_of_route(err);
}

static bool find_route(rdma_link *link, const attempt *a, error *err) {
    if (rdma_create_id(link->events, &link->id, NULL, RDMA_PS_TCP)) return error_of_route(err);
    if (rdma_resolve_addr(link->id, NULL, a->daemon, PEER_SILENCE_MS)) return error_of_route(err);
    if (!await_route(link, RDMA_CM_EVENT_ADDR_RESOLVED, a->deadline_ns, err)) return false;
    if (rdma_resolve_route(link->id, PEER_SILENCE_MS)) return error_of_route(err);
    return await_route(link, RDMA_CM_EVENT_ROUTE_RESOLVED, a->deadline_ns, err);
}

static bool send_request(rdma_link *link, attempt *a, handshake_request sent, handshake_reply *reply, error *err) {
    struct rdma_conn_param params = link_connection_params(&sent, sizeof sent);
    cm_event event;
    if (rdma_connect(link->id, &params)) return error_from_errno(err, "connecting");
    if (!await_event(link, &event, a->deadline_ns, err)) return false;

    link->is_established = event.type == RDMA_CM_EVENT_ESTABLISHED;
    if (!link->is_established && event.type != RDMA_CM_EVENT_REJECTED) {
        return error_set(err, "its host does not answer over RDMA (%s)", rdma_event_str(event.type));
    }
    if (!link->is_established && event.status != REJECTED_BY_LISTENER && (!event.size || !event.private_data[0])) {
        a->is_absent = true;
        return error_set(err, "nothing listens there");
    }
    a->was_answered = true;
    slice bytes = {event.private_data, event.size};
    if (!handshake_read_reply(reply, bytes, &sent, a->key, &a->is_absent, err)) return false;
    bool is_admitted = reply->head.code == HANDSHAKE_ADMITTED;
    return link->is_established == is_admitted || error_malformed(err);
}

static bool ask_for_challenge(attempt *a, handshake_reply *challenge, error *err) {
    rdma_link *link = link_create(err);
    bool ok = link && find_route(link, a, err) && link_create_queues(link, 0, err) &&
              send_request(link, a, handshake_ask(a->key), challenge, err);
    link_destroy(link);
    return ok;
}

static bool connect_with_answer(rdma_link *link, attempt *a, const handshake_reply *challenge, error *err) {
    if (!find_route(link, a, err) || !link_create_queues(link, challenge->message_limit, err)) return false;
    handshake_request answer =
        handshake_answer(a->key, challenge, (uintptr_t)link->inbox.memory.data, link->inbox.mr->rkey);
    handshake_reply admission = {0};
    if (!send_request(link, a, answer, &admission, err)) return false;
    link->peer_address = admission.inbox_address;
    link->peer_key = admission.inbox_key;
    return true;
}

static channel *answer_challenge(attempt *a, const handshake_reply *challenge, error *err) {
    rdma_link *link = link_create(err);
    if (link && connect_with_answer(link, a, challenge, err)) return &link->base;
    link_destroy(link);
    return NULL;
}

channel *rdma_open_client(const char *address, const shared_key *key, uint64_t deadline_ns, bool *is_absent,
                          error *err) {
    struct addrinfo *list = address_resolve(address, false, err);
    attempt a = {0};
    channel *c = NULL;
    for (const struct addrinfo *to = list; to && !a.was_answered; to = to->ai_next) {
        handshake_reply challenge = {0};
        a = (attempt){.key = key, .daemon = to->ai_addr, .deadline_ns = address_deadline(to, deadline_ns)};
        if (ask_for_challenge(&a, &challenge, err)) {
            a.deadline_ns = deadline_ns;
            c = answer_challenge(&a, &challenge, err);
        }
        /* An address that only fails does not cancel an earlier one's refusal. */
        if (a.is_absent || a.was_answered) *is_absent = a.is_absent;
    }
    if (list) freeaddrinfo(list);
    if (*is_absent && !a.was_answered) error_set(err, "nothing listens there");
    return c;
}
