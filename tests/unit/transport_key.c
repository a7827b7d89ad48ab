/* A key that users made with version 0.1.0. */
#include "support/check.h"
#include "transport/internal.h"

#include <sodium.h>

TEST(a_key_of_version_1_gives_the_secrets_that_it_always_gave) {
    static const char *const released[] = {
        [KEY_FOR_TCP_DAEMON] = "a7b3d75b7fd1e5f00f9c7d7134e3e523bb03300d925b6a15b64983390ef4be77",
        [KEY_FOR_TCP_CLIENT] = "20d34a55d2ead7857bde4476d38232aab48f30134b440f32665e5db98dbe8920",
        [KEY_FOR_RDMA_DAEMON] = "4bb0b8f6ac667fccb1af9cac7fba0d535660e5c3bbffeb7ef1e5c8f766612c10",
        [KEY_FOR_RDMA_CLIENT] = "a1812103aa904767972ed3d4382538f22e85ca447598d7a229799ac826408e56",
    };
    shared_key key;
    error err;
    CHECK_OK(key_read_file(&key, KEY_PATH, &err), err);
    for (key_purpose purpose = KEY_FOR_TCP_DAEMON; purpose <= KEY_FOR_RDMA_CLIENT; purpose++) {
        uint8_t secret[sizeof key.bytes];
        char digits[2 * sizeof secret + 1];
        key_derive(secret, &key, purpose);
        sodium_bin2hex(digits, sizeof digits, secret, sizeof secret);
        CHECK_TEXT_EQ(digits, released[purpose]);
    }
}
