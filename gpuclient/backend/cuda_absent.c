/* Takes the place of cuda/ in a build without a toolkit. */
#include "backend/backend.h"

backend *backend_open_cuda(bool *is_absent, error *err) {
    *is_absent = true;
    error_set(err, "this build has no CUDA");
    return NULL;
}

bool backend_sees_cuda_card(void) {
    return false;
}

void backend_release_cuda(void) {}
