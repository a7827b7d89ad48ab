#include "flags/manual/manual.h"
#include "serve.h"
#include "transport/transport.h"

#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MODEL,
    LISTEN,
    KEY_FILE,
    INSECURE,
    NEW_KEY,
    ALLOW_USER,
    THREADS,
    RAM,
    LAYERS,
    MLOCK,
    DIRECT_IO,
    EXIT_WHEN_IDLE,
    SHARD_FDS,
    GENERATE,
    HELP,
    VERSION
};
enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

#define DESCRIPTION                                                                                                    \
    "It loads a GGUF model's routed experts once. Clients on this machine map them; others fetch them or have "        \
    "them computed, over ZeroMQ or RDMA. It prints a line starting \"ready\" when it can serve, and ends on SIGINT "   \
    "or SIGTERM."

static const flag flags[] = {
    [MODEL] = {"-m --model", FLAG_TEXT, "FILE", .help = "A GGUF file, or any shard of one"},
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
    /* For a client that starts its own daemon. It sets the variable, which a daemon of another version ignores, so that
     * the two get as far as naming their versions. */
    [SHARD_FDS] = {"--shard-fds", FLAG_TEXT, "N,N...", .environment = "EXPERTD_SHARD_FDS"},
    [GENERATE] = MANUAL_FLAG,
    [HELP] = {"-h --help", FLAG_SWITCH, .help = "Print this"},
    [VERSION] = {"--version", FLAG_SWITCH, .help = "Print the version"},
};

static const manual_command usage = {NULL, "-m FILE [flags]",
                                     "Holds a model's experts in RAM, and serves them to `expert`"};

static void check_endpoints(const setting *settings, buffer *complaints) {
    bool has_key = settings[KEY_FILE].source, is_insecure = settings[INSECURE].integer, has_network = false;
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

static void check_settings(const setting *settings, buffer *complaints) {
    if (settings[GENERATE].source) return;
    if (settings[NEW_KEY].source) {
        for (size_t i = 0; i < COUNT_OF(flags); i++) {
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

static store_config choose_experts(const setting *settings, const catalog *c) {
    store_config config = {
        .last_layer = c ? c->layer_count - 1 : 0,
        .ram_bytes = settings[RAM].source ? (uint64_t)settings[RAM].integer : UINT64_MAX,
        .locks_memory = settings[MLOCK].integer,
        .reads_directly = settings[DIRECT_IO].integer,
    };
    if (settings[LAYERS].source) parse_layers(settings[LAYERS].text, &config);
    return config;
}

static bool make_key(const char *path, error *err) {
    if (!key_create_file(path, err)) return error_prefix(err, "--new-key");
    log_line("wrote %s: copy it to each machine, and give it to both programs with --key-file", path);
    return true;
}

/* Closes the descriptors, which share their locks with the client's. */
static gguf *open_inherited(const char *path, const setting *list, error *err) {
    int fds[MOST_SHARDS];
    uint32_t count = 0;
    for (const char *at = list->text; *at;) {
        char *end;
        long fd = strtol(at, &end, 10);
        if (fd <= STDERR_FILENO || fd > INT32_MAX || (*end && *end != ',') || count == MOST_SHARDS) {
            error_set(err, "%s: '%s' is not a list of descriptors", list->name, list->text);
            return NULL;
        }
        fds[count++] = (int)fd;
        at = *end ? end + 1 : end;
    }
    gguf *file = gguf_reopen(path, fds, count, err);
    while (count) close(fds[--count]);
    return file;
}

static bool run(const setting *settings, error *err) {
    if (settings[NEW_KEY].source) return make_key(settings[NEW_KEY].text, err);
    shared_key key;
    const char *key_path = settings[KEY_FILE].text;
    if (key_path && !key_read_file(&key, key_path, err)) return error_prefix(err, "--key-file");
    uid_t guests[SERVICE_MOST_GUESTS];
    for (uint32_t i = 0; i < settings[ALLOW_USER].text_count; i++) {
        const char *name = settings[ALLOW_USER].texts[i];
        if (!parse_user(name, &guests[i])) return error_set(err, "--allow-user: there is no user '%s'", name);
    }

    if (!await_stop_signals(err)) return false;
    const char *path = settings[MODEL].text;
    gguf *file = settings[SHARD_FDS].source ? open_inherited(path, &settings[SHARD_FDS], err) : gguf_open(path, err);
    catalog *c = file ? catalog_create(file, err) : NULL;
    buffer local = {0};
    bool has_endpoints = settings[LISTEN].text_count > 0;
    bool ok = c && (has_endpoints || endpoint_for_local_file(&local, catalog_file_identity(c), err));
    service_config config = {
        .catalog = c,
        .endpoints = has_endpoints ? settings[LISTEN].texts : (const char *const *)&local.data,
        .endpoint_count = has_endpoints ? settings[LISTEN].text_count : 1,
        .thread_count = settings[THREADS].integer > 0 ? (uint32_t)settings[THREADS].integer : host_cpu_count(),
        .experts = choose_experts(settings, c),
        .key = key_path ? &key : NULL,
        .guests = guests,
        .guest_count = settings[ALLOW_USER].text_count,
    };
    ok = ok && (!settings[DIRECT_IO].integer || gguf_use_direct_io(file, err)) &&
         serve(&config, settings[EXIT_WHEN_IDLE].integer, err);
    buffer_free(&local);
    catalog_destroy(c);
    gguf_close(file);
    return ok;
}

int main(int argc, char **argv) {
    limits_fail_softly();
    flag_table table = {flags, COUNT_OF(flags), 0};
    setting settings[COUNT_OF(flags)] = {0};
    buffer complaints = {0};
    flags_parse(table, settings, argc - 1, argv + 1, &complaints);
    check_settings(settings, &complaints);

    int status = 0;
    error err;
    if (settings[HELP].integer) {
        printf("Usage: expertd %s\n\n%s.\n\n", usage.usage, usage.summary);
        flags_print_help(table);
    } else if (settings[VERSION].integer) {
        printf("expertd " EXPERTD_VERSION "\n");
    } else if (complaints.size) {
        fputs(complaints.data, stderr);
        status = EXIT_USAGE;
    } else if (settings[GENERATE].source) {
        manual_print(&(manual){"expertd", usage.summary, DESCRIPTION, "expert", table, &usage, 1},
                     settings[GENERATE].integer);
    } else if (!run(settings, &err)) {
        error_add_near_limits(&err);
        log_line("expertd: %s", err.message);
        status = EXIT_FAILED;
    }
    buffer_free(&complaints);
    settings_free(settings, COUNT_OF(settings));
    return status;
}
