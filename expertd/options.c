#include "options.h"

#include "flags/manual/manual.h"

#include <pwd.h>
#include <stdio.h>
#include <string.h>

static const flag flags[OPTION_COUNT] = {
    [MODEL] = {"-m --model", FLAG_TEXT, "FILE", .help = "A GGUF file, or any shard of one"},
    [HEAD_FILE] = {"-md --model-draft --spec-draft-model", FLAG_TEXT, "FILE",
                   .help = "The model's draft head, where that is a file of its own with experts"},
    [LISTEN] = {"--listen", FLAG_TEXT, "ENDPOINT",
                .help =
                    "shm:PATH, tcp://HOST:PORT or rdma://HOST:PORT; may be repeated (default: where `expert` looks)"},
    [KEY_FILE] = {"--key-file", FLAG_TEXT, "FILE", .help = "Over the network, serve only clients that have this key"},
    [INSECURE] = {"--insecure", FLAG_SWITCH, .help = "Over the network, serve anyone, and encrypt nothing"},
    [NEW_KEY] = {"--new-key", FLAG_TEXT, "FILE", .help = "Write a new key to this file, and do nothing else"},
    [ALLOW_USER] = {"--allow-user", FLAG_TEXT, "USER", .help = "Over shm:, serve this user too; may be repeated"},
    [THREADS] = {"-t --threads", FLAG_INTEGER, "N", .help = "Threads that compute experts (default, or -1: one a core)",
                 .least = -1, .most = 1024},
    [RAM] = {"--ram", FLAG_SIZE, "SIZE", .help = "The most RAM for experts; the rest are read from disk"},
    [LAYERS] = {"--layers", FLAG_TEXT, "A-B", .help = "Hold only these layers, counted from 0 and both included"},
    [MLOCK] = {"--mlock", FLAG_SWITCH, .help = "Keep the experts from being swapped out"},
    [DIRECT_IO] = {"-dio --direct-io", FLAG_SWITCH, .help = "Read the experts past the page cache"},
    [EXIT_WHEN_IDLE] = {"--exit-when-idle", FLAG_SWITCH, .help = "End with the last client"},
    /* For a client that starts its own daemon. The client sets the variable and not the flag: a daemon of another
     * version ignores an unknown variable, so the two get as far as naming their versions. */
    [SHARD_FDS] = {"--shard-fds", FLAG_TEXT, "N,N...", .environment = "EXPERTD_SHARD_FDS"},
    [GENERATE] = MANUAL_FLAG,
    [HELP] = {"-h --help", FLAG_SWITCH, .help = "Print this"},
    [VERSION] = {"--version", FLAG_SWITCH, .help = "Print the version"},
};

const flag_table daemon_flags = {.flags = flags, .count = OPTION_COUNT};

static void check_endpoints(const setting *settings, buffer *complaints) {
    bool has_key = settings[KEY_FILE].source;
    bool is_insecure = settings[INSECURE].integer;
    bool has_network = false;
    if (settings[LISTEN].text_count > SERVICE_MOST_ENDPOINTS) {
        flags_complain(complaints, "--listen", "the limit is %d endpoints", SERVICE_MOST_ENDPOINTS);
    }
    for (uint32_t i = 0; i < settings[LISTEN].text_count; i++) {
        const char *endpoint = settings[LISTEN].texts[i];
        error err;
        has_network |= !endpoint_is_local(endpoint);
        if (!endpoint_check(endpoint, &err)) {
            flags_complain(complaints, "--listen", "%s", err.message);
        } else if (!endpoint_is_local(endpoint) && !has_key && !is_insecure) {
            flags_complain(complaints, "--listen",
                           "whoever reaches %s could read the model, so it needs --key-file (make a key with "
                           "--new-key) or --insecure",
                           endpoint);
        }
    }
    if (has_key && is_insecure) {
        flags_complain(complaints, "--insecure", "it contradicts --key-file: give one of them");
    } else if ((has_key || is_insecure) && !has_network) {
        flags_complain(complaints, settings[has_key ? KEY_FILE : INSECURE].name,
                       "it applies only to tcp:// and rdma://, and --listen names neither");
    }
}

static bool parse_user(const char *text, uid_t *user) {
    const struct passwd *known = getpwnam(text);
    int64_t number = known ? known->pw_uid : 0;
    if (!known && !parse_integer(text, 0, UINT32_MAX - 1, &number)) return false;
    *user = (uid_t)number;
    return true;
}

static void check_guests(const setting *guests, const setting *endpoints, buffer *complaints) {
    bool has_socket = false;
    for (uint32_t i = 0; i < endpoints->text_count; i++) has_socket |= endpoint_is_local(endpoints->texts[i]);
    if (guests->text_count && !has_socket) {
        flags_complain(complaints, guests->name, "it needs --listen shm:PATH, in a folder that others can enter");
    }
    if (guests->text_count > SERVICE_MOST_GUESTS) {
        flags_complain(complaints, guests->name, "the limit is %d users", SERVICE_MOST_GUESTS);
    }
    for (uint32_t i = 0; i < guests->text_count; i++) {
        if (parse_user(guests->texts[i], &(uid_t){0})) continue;
        flags_complain(complaints, guests->name, "there is no user '%s'", guests->texts[i]);
    }
}

/* "A-B", or "A" for one layer. */
static bool parse_layers(const char *text, store_config *config) {
    char first_text[32];
    size_t size = strcspn(text, "-");
    int64_t first, last;
    if (size >= sizeof first_text) return false;
    snprintf(first_text, size + 1, "%s", text);
    if (!parse_integer(first_text, 0, INT32_MAX, &first) ||
        !parse_integer(text[size] ? text + size + 1 : text, first, INT32_MAX, &last)) {
        return false;
    }
    config->first_layer = (uint32_t)first;
    config->last_layer = (uint32_t)last;
    return true;
}

void options_check(const setting *settings, buffer *complaints) {
    if (settings[GENERATE].source) return;
    if (settings[NEW_KEY].source) {
        for (size_t i = 0; i < OPTION_COUNT; i++) {
            if (i == NEW_KEY || settings[i].source != FROM_FLAG) continue;
            flags_complain(complaints, settings[i].name, "--new-key only writes a key; serve with a second command");
        }
        return;
    }
    if (!settings[MODEL].source && !complaints->size) flags_complain(complaints, "-m", "a model is needed; see --help");
    if (settings[LAYERS].source && !parse_layers(settings[LAYERS].text, &(store_config){0})) {
        flags_complain(complaints, "--layers", "'%s' is not a range such as 0-19", settings[LAYERS].text);
    }
    if (settings[THREADS].source && !settings[THREADS].integer) {
        flags_complain(complaints, settings[THREADS].name, "0 threads can do nothing; -1 is one a core");
    }
    check_endpoints(settings, complaints);
    check_guests(&settings[ALLOW_USER], &settings[LISTEN], complaints);
}

store_config options_store_config(const setting *settings, const catalog *c) {
    store_config config = {
        .last_layer = c->layer_count - 1,
        .ram_bytes = settings[RAM].source ? (uint64_t)settings[RAM].integer : UINT64_MAX,
        .locks_memory = settings[MLOCK].integer,
        .reads_directly = settings[DIRECT_IO].integer,
    };
    if (settings[LAYERS].source) parse_layers(settings[LAYERS].text, &config);
    if (config.last_layer + 1 == c->body_layer_count) config.last_layer = c->layer_count - 1; /* a draft head's */
    return config;
}

bool options_guests(const setting *settings, uid_t guests[SERVICE_MOST_GUESTS], error *err) {
    for (uint32_t i = 0; i < settings[ALLOW_USER].text_count; i++) {
        const char *name = settings[ALLOW_USER].texts[i];
        if (!parse_user(name, &guests[i])) return error_set(err, "--allow-user: there is no user '%s'", name);
    }
    return true;
}
