/* Who may call: the holders of a key, and among web pages only those of a trusted origin. */
#include "server/internal.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

typedef struct {
    char text[256];
} host_name;

/* The host in "http://name:80", "name:80" or "[::1]:80". Empty when it is too long. */
static host_name host_of(const char *address) {
    const char *scheme_end = strstr(address, "://");
    const char *start = scheme_end ? scheme_end + strlen("://") : address;
    bool is_bracketed = *start == '[';
    size_t size = strcspn(start + is_bracketed, is_bracketed ? "]" : ":/");
    host_name name = {0};
    if (size < sizeof name.text) memcpy(name.text, start + is_bracketed, size);
    return name;
}

static bool ends_with(const char *name, const char *ending) {
    return strlen(name) >= strlen(ending) && strcasecmp(name + strlen(name) - strlen(ending), ending) == 0;
}

static bool is_loopback(const char *name) {
    struct in_addr address;
    if (inet_pton(AF_INET, name, &address)) return ntohl(address.s_addr) >> 24 == 127;
    return strcasecmp(name, "localhost") == 0 || ends_with(name, ".localhost") || strcmp(name, "::1") == 0;
}

/* Guards against DNS rebinding: whoever owns a public name can point it at this machine, and so make a page of theirs
 * look like the server's own. */
static bool is_trusted_host(const server_config *config, const char *name) {
    static const char *const private_endings[] = {".localhost", ".local", ".internal", ".home.arpa"};
    if (!*name) return false;
    if (!strchr(name, '.') || inet_pton(AF_INET, name, &(struct in_addr){0}) || strcasecmp(name, config->host) == 0)
        return true;
    for (size_t i = 0; i < COUNT_OF(private_endings); i++) {
        if (ends_with(name, private_endings[i])) return true;
    }
    for (size_t i = 0; i < json_array_size(config->origins); i++) {
        const char *listed = json_string_value(json_array_get(config->origins, i));
        if (strcmp(listed, "*") == 0 || strcasecmp(host_of(listed).text, name) == 0) return true;
    }
    return false;
}

static bool is_listed(const server_config *config, const char *origin) {
    for (size_t i = 0; i < json_array_size(config->origins); i++) {
        const char *listed = json_string_value(json_array_get(config->origins, i));
        if (strcmp(listed, "*") == 0 || strcasecmp(listed, origin) == 0) return true;
    }
    return false;
}

/* A browser sends Origin with every POST, a form's too. With keys the Host is not checked, since a page that has no key
 * gains nothing from a forged name. */
void access_check_origin(exchange *x) {
    const char *origin = exchange_header(x, "Origin");
    const char *host = exchange_header(x, MHD_HTTP_HEADER_HOST);
    bool needs_trust = host && (origin || x->server->is_loopback) && !json_array_size(x->config->keys);
    if (needs_trust && !is_trusted_host(x->config, host_of(host).text)) {
        refuse_with(x, MHD_HTTP_FORBIDDEN,
                    "the host name '%.200s' is not trusted; list it in --cors-origins, or set --api-key", host);
        return;
    }
    if (!origin) return;
    const char *scheme_end = strstr(origin, "://");
    bool is_own = host && scheme_end && strcasecmp(scheme_end + strlen("://"), host) == 0;
    x->is_origin_allowed = is_own || is_loopback(host_of(origin).text) || is_listed(x->config, origin);
    if (!x->is_origin_allowed)
        refuse_with(x, MHD_HTTP_FORBIDDEN, "pages from '%.200s' may not call; list it in --cors-origins", origin);
}

/* A comparison in constant time: that depends only on the length of `given`. */
static bool is_same_secret(const char *given, const char *key, size_t key_size) {
    size_t size = strlen(given);
    volatile size_t difference = size ^ key_size;
    for (size_t i = 0; i < size; i++) difference |= (uint8_t)(given[i] ^ key[i % key_size]);
    return !difference;
}

static bool find_key(const json_t *keys, const char *given, uint32_t *index) {
    bool is_found = false;
    for (size_t i = 0; given && i < json_array_size(keys); i++) {
        const json_t *key = json_array_get(keys, i);
        if (!is_same_secret(given, json_string_value(key), json_string_length(key))) continue;
        is_found = true;
        *index = (uint32_t)i;
    }
    return is_found;
}

void access_check_key(exchange *x) {
    static const char scheme[] = "Bearer ";
    const json_t *keys = x->config->keys;
    if (!json_array_size(keys)) return;
    const char *bearer = exchange_header(x, MHD_HTTP_HEADER_AUTHORIZATION);
    if (bearer && strncasecmp(bearer, scheme, strlen(scheme)) == 0) bearer += strlen(scheme);
    if (bearer) bearer += strspn(bearer, " ");
    if (find_key(keys, bearer, &x->key_index) || find_key(keys, exchange_header(x, "X-Api-Key"), &x->key_index)) return;
    refuse_with(x, MHD_HTTP_UNAUTHORIZED, "Invalid API Key");
}

void access_note_user(const exchange *x) {
    server *s = x->server;
    pthread_mutex_lock(&s->lock);
    if (!s->has_user) s->first_user = x->key_index;
    s->has_user = true;
    if (s->first_user != x->key_index) s->has_several_users = true;
    pthread_mutex_unlock(&s->lock);
}

bool access_has_other_users(const exchange *x) {
    server *s = x->server;
    pthread_mutex_lock(&s->lock);
    bool has_others = s->has_several_users || (s->has_user && s->first_user != x->key_index);
    pthread_mutex_unlock(&s->lock);
    return has_others;
}

void access_add_headers(const exchange *x, struct MHD_Response *response) {
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    if (!x->is_origin_allowed) return;
    MHD_add_response_header(response, "Access-Control-Allow-Origin", exchange_header(x, "Origin"));
    if (strcmp(x->method, "OPTIONS") != 0) return;
    const char *headers = exchange_header(x, "Access-Control-Request-Headers");
    if (headers) MHD_add_response_header(response, "Access-Control-Allow-Headers", headers);
    MHD_add_response_header(response, "Access-Control-Allow-Methods", "GET, POST");
    MHD_add_response_header(response, "Access-Control-Max-Age", "600");
}
