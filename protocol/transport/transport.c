#include "transport/internal.h"
#include "transport/shm/shm.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static const transport_ops *const transports[] = {&shm_transport, &tcp_transport, &rdma_transport};

static bool has_scheme(const char *endpoint, const transport_ops *transport) {
    return strncasecmp(endpoint, transport->scheme, strlen(transport->scheme)) == 0;
}

static const transport_ops *find_transport(const char *endpoint, const char **address, error *err) {
    for (size_t i = 0; i < COUNT_OF(transports); i++) {
        if (!has_scheme(endpoint, transports[i])) continue;
        *address = endpoint + strlen(transports[i]->scheme);
        return transports[i]->check(*address, err) ? transports[i] : NULL;
    }
    error_set(err, "'%s' is not an endpoint: write shm:PATH, tcp://HOST:PORT or rdma://HOST:PORT", endpoint);
    return NULL;
}

bool endpoint_check(const char *endpoint, error *err) {
    const char *address;
    return find_transport(endpoint, &address, err) != NULL;
}

bool endpoint_is_local(const char *endpoint) {
    return has_scheme(endpoint, &shm_transport);
}

bool endpoint_is_held(const char *endpoint, uint64_t deadline_ns, uint64_t *pending_bytes) {
    const char *path;
    *pending_bytes = 0;
    return find_transport(endpoint, &path, &(error){0}) == &shm_transport &&
           shm_is_claimed(path, deadline_ns, pending_bytes);
}

bool endpoint_for_local_file(buffer *endpoint, uint64_t identity, error *err) {
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    bool has_runtime = runtime && runtime[0] == '/' && access(runtime, W_OK) == 0;
    buffer_printf(endpoint, "shm:%s/expertd-%u", has_runtime ? runtime : "/tmp", getuid());
    if (endpoint->failed) return error_of_memory(err);

    const char *directory = endpoint->data + strlen("shm:");
    struct stat status;
    if ((mkdir(directory, 0700) && errno != EEXIST) || lstat(directory, &status)) {
        return error_from_errno(err, "%s", directory);
    }
    if (!S_ISDIR(status.st_mode) || status.st_uid != getuid() || (status.st_mode & 077)) {
        return error_set(err, "%s must be a folder that only this user can open", directory);
    }
    buffer_printf(endpoint, "/%016" PRIx64, identity);
    return !endpoint->failed || error_of_memory(err);
}

channel *channel_connect(const char *endpoint, const shared_key *key, uint64_t deadline_ns, bool *is_absent,
                         error *err) {
    const char *address;
    const transport_ops *transport = find_transport(endpoint, &address, err);
    *is_absent = false;
    return transport ? transport->connect(address, key, deadline_ns, is_absent, err) : NULL;
}

void channel_close(channel *c) {
    if (c) c->ops->close(c);
}

bool channel_send(channel *c, const slice *parts, size_t part_count, error *err) {
    return c->ops->send(c, parts, part_count, err);
}

bool channel_receive(channel *c, slice *message, uint64_t deadline_ns, error *err) {
    return c->ops->receive(c, message, deadline_ns, err);
}

void channel_set_spinning(channel *c, bool spins) {
    c->sleeps_at_once = !spins;
}

void channel_interrupt(channel *c) {
    c->ops->interrupt(c);
}

int channel_experts_fd(const channel *c) {
    return c->experts_fd;
}

listener *listener_open(const char *endpoint, const listener_config *config, error *err) {
    const char *address;
    const transport_ops *transport = find_transport(endpoint, &address, err);
    listener *l = transport ? transport->listen(address, config, err) : NULL;
    if (l && descriptors_hold(&l->spare, 2 * SPARE_DESCRIPTORS, err)) return l;
    listener_close(l);
    error_prefix(err, "listening on %s", endpoint);
    return NULL;
}

bool listener_wait(listener *l) {
    descriptors_release(&l->spare);
    return l->ops->wait(l);
}

channel *listener_accept(listener *l, int experts_fd, error *err) {
    return l->ops->accept(l, experts_fd, err);
}

void listener_tell_pending(listener *l, uint64_t bytes) {
    if (l->ops->tell_pending) l->ops->tell_pending(l, bytes);
}

void listener_stop(listener *l) {
    l->ops->stop(l);
}

void listener_close(listener *l) {
    if (!l) return;
    descriptors_release(&l->spare);
    l->ops->close_listener(l);
}
