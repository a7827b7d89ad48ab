/* How decode steps reach a GPU: as graphs whose kernels start early where that works, and else in a plainer way. */
#include "engine/internal.h"

typedef bool stepping_trial(engine *e, error *err);

static bool has_early_starts(const device_state *d) {
    return d->backend->starts_early && *d->backend->starts_early;
}

/* A lost card allows no further trial, so the message names the plainer ways for the user to choose. */
static bool is_lost_in_trial(const engine *e, error *err) {
    if (!engine_is_lost(e)) return false;
    const device_state *d = &e->device;
    const char *flags = NULL;
    if (has_early_starts(d)) flags = d->uses_graphs ? "--no-early-start or --step host" : "--no-early-start";
    if (!flags && d->uses_graphs) flags = "--step host";
    if (flags) error_prefix(err, "trying a decode step (%s may avoid this)", flags);
    return true;
}

static void step_from_host(device_state *d) {
    d->uses_graphs = false;
    d->backend->destroy_graphs(d->backend);
    if (d->experts) experts_step_from_host(d->experts);
}

/* Gives up early starts and then, under --step auto, graphs, until the trial passes. */
static bool settle_stepping(engine *e, stepping_trial *trial, error *err) {
    device_state *d = &e->device;
    if (trial(e, err)) return true;
    if (is_lost_in_trial(e, err)) return false;
    error cause = *err;
    if (has_early_starts(d)) {
        *d->backend->starts_early = false;
        if (trial(e, err)) {
            log_line("notice: %s; no kernel starts early, which is a little slower", cause.message);
            d->given_up = "early starts";
            return true;
        }
        cause = *err;
    }
    if (is_lost_in_trial(e, err) || !d->uses_graphs) return false;
    if (e->config.stepping != STEP_AUTO) return error_prefix(err, "--step graph");
    step_from_host(d);
    if (!trial(e, err)) return false;
    log_line("notice: %s; the host steps each layer, which is slower", cause.message);
    d->given_up = "graphs";
    return true;
}

static bool check_steps(engine *e, error *err) {
    return backend_check_steps(e->device.backend, e->device.uses_graphs, err);
}

bool choose_stepping(engine *e, error *err) {
    device_state *d = &e->device;
    d->uses_graphs = e->config.stepping != STEP_HOST;
    if (e->config.forbids_early_starts && has_early_starts(d)) *d->backend->starts_early = false;
    return settle_stepping(e, check_steps, err);
}

bool check_mailbox(engine *e, error *err) {
    device_state *d = &e->device;
    if (!d->uses_graphs || e->config.stepping != STEP_AUTO || !e->catalog->expert_count) return true;
    if (backend_check_mailbox(d->backend)) return true;
    if (!d->backend->finish(d->backend, QUEUE_MAIN, err) && is_lost_in_trial(e, err)) return false;
    step_from_host(d);
    d->given_up = "the mailbox";
    log_line(
        "notice: a running kernel does not see the host's writes here, so the host steps each layer, which is slower");
    return true;
}

static bool capture_graph(engine *e, step_kind kind, uint32_t token_count, error *err) {
    device_state *d = &e->device;
    bool is_needed = d->experts ? experts_begin_capture(d->experts, kind, token_count) : kind == STEP_PLAIN;
    if (!is_needed) return true;
    d->graphs[kind][token_count - 1] = capture_step(e, token_count, err);
    if (d->experts) experts_end_capture(d->experts);
    return d->graphs[kind][token_count - 1] != NULL;
}

static bool capture_each_graph(engine *e, error *err) {
    device_state *d = &e->device;
    if (!d->uses_graphs) return true;
    d->backend->destroy_graphs(d->backend);
    for (uint32_t count = 1; count <= e->plan.model.step_tokens; count++) {
        if (!capture_graph(e, STEP_PLAIN, count, err) || !capture_graph(e, STEP_PREDICTING, count, err)) return false;
    }
    return capture_drafting(e, err);
}

bool capture_graphs(engine *e, error *err) {
    return settle_stepping(e, capture_each_graph, err);
}
