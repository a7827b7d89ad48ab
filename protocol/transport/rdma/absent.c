/* rdma:// in a build without its libraries. */
#include "transport/internal.h"

static bool refuse(const char *address, error *err) {
    return error_set(err, "rdma://%s needs a build with libibverbs and librdmacm, and this one has neither", address);
}

const transport_ops rdma_transport = {.scheme = "rdma://", .check = refuse};
