/* HOST:PORT, as tcp:// and rdma:// take it. Private to this module. */
#pragma once

#include "base/base.h"

#include <netdb.h>

bool address_check(const char *address, error *err);
/* With no look-up: whether the host is `localhost` or a numeric loopback address. */
bool address_is_loopback(const char *address);
/* Release the list with freeaddrinfo. */
struct addrinfo *address_resolve(const char *address, bool is_for_listening, error *err);
/* The deadline for trying one address of a list: half of the time is left for those after it. */
uint64_t address_deadline(const struct addrinfo *address, uint64_t deadline_ns);
