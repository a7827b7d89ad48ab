/* A key file is one line: "expertd-key-1:" and 64 hexadecimal digits. */
#include "transport/internal.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define KEY_PREFIX "expertd-key-"
#define KEY_VERSION "1:"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum { KEY_DIGITS = 2 * sizeof(shared_key), LONGEST_KEY_FILE = 1024 };

static bool skip_prefix(slice *text, const char *prefix) {
    size_t size = strlen(prefix);
    if (text->size < size || strncasecmp(text->data, prefix, size) != 0) return false;
    *text = (slice){text->data + size, text->size - size};
    return true;
}

/* No message quotes the text, which may be most of a secret. */
static bool parse_key(shared_key *key, slice text, error *err) {
    skip_prefix(&text, BYTE_ORDER_MARK);
    while (text.size && isspace((uint8_t)text.data[0])) text = (slice){text.data + 1, text.size - 1};
    while (text.size && isspace((uint8_t)text.data[text.size - 1])) text.size--;
    if (!skip_prefix(&text, KEY_PREFIX)) return error_set(err, "this is not a key: make one with `expertd --new-key`");
    if (!skip_prefix(&text, KEY_VERSION)) return error_set(err, "this program reads only keys of version 1");
    if (text.size != KEY_DIGITS ||
        sodium_hex2bin(key->bytes, sizeof key->bytes, text.data, text.size, NULL, NULL, NULL)) {
        return error_set(err, "the key is damaged: it must have %d hexadecimal digits", KEY_DIGITS);
    }
    return true;
}

bool key_read_file(shared_key *key, const char *path, error *err) {
    buffer text = {0};
    bool ok = buffer_read_file(&text, path, LONGEST_KEY_FILE, err);
    if (ok && !parse_key(key, (slice){text.data, text.size}, err)) ok = error_prefix(err, "%s", path);
    sodium_memzero(text.data, text.size);
    buffer_free(&text);
    return ok;
}

bool key_create_file(const char *path, error *err) {
    if (sodium_init() < 0) return error_set(err, "libsodium could not start");
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 && errno == EEXIST) return error_set(err, "%s exists already, and is left as it is", path);
    if (fd < 0) return error_from_errno(err, "%s", path);

    shared_key key;
    char digits[KEY_DIGITS + 1];
    randombytes_buf(key.bytes, sizeof key.bytes);
    sodium_bin2hex(digits, sizeof digits, key.bytes, sizeof key.bytes);
    bool ok = dprintf(fd, KEY_PREFIX KEY_VERSION "%s\n", digits) > 0 && fsync(fd) == 0;
    if (!ok) error_from_errno(err, "%s", path);
    close(fd);
    if (!ok) unlink(path);
    return ok;
}

void key_derive(uint8_t *secret, const shared_key *key, key_purpose purpose) {
    crypto_kdf_derive_from_key(secret, sizeof key->bytes, purpose, "expertd1", key->bytes);
}
