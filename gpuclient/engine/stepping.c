/* How decode steps reach a GPU: as graphs whose kernels start early where that works, and else in a plainer way. */
#include "engine/internal.h"

typedef bool stepping_trial(engine *e, error *err);

/* Nothing can be tried after that, so the user must choose the plainer way. */
static bool is_lost_in_trial(const engine *e, error *err) {
    if (!engine_is_lost(e)) return false;
    const bool *starts_early = e->backend->starts_early;
    bool has_early_starts = starts_early && *starts_early;
    if (!has_early_starts && !e->uses_graphs) return true;
    error_prefix(err, "trying a decode step (%s%s%s may avoid this)", has_early_starts ? "--no-early-start" : "",
                 has_early_starts && e->uses_graphs ? " or " : "", e->uses_graphs ? "--step host" : "");
    return true;
}

/* Gives up early starts and then, under --step auto, graphs, until the trial passes. */
static bool settle_stepping(engine *e, stepping_trial *trial, error *err) {
    if (trial(e, err)) return true;
    if (is_lost_in_trial(e, err)) return false;
    error cause = *err;
    bool *starts_early = e->backend->starts_early;
    if (starts_early && *starts_early) {
        *starts_early = false;
        if (trial(e, err)) {
            log_line("notice: %s; no kernel starts early, which is a little slower", cause.message);
            e->given_up = "early starts";
            return true;
        }
        cause = *err;
    }
    if (is_lost_in_trial(e, err) || !e->uses_graphs) return false;
    if (e->config.stepping != STEP_AUTO) return error_prefix(err, "--step graph");
    e->uses_graphs = false;
    e->backend->destroy_graphs(e->backend);
    if (e->experts) experts_step_from_host(e->experts);
    if (!trial(e, err)) return false;
    log_line("notice: %s; the host steps each layer, which is slower", cause.message);
    e->given_up = "graphs";
    return true;
}

static bool check_steps(engine *e, error *err) {
    return backend_check_steps(e->backend, e->uses_graphs, err);
}

bool choose_stepping(engine *e, error *err) {
    e->uses_graphs = e->config.stepping != STEP_HOST;
    if (e->config.forbids_early_starts && e->backend->starts_early) *e->backend->starts_early = false;
    return settle_stepping(e, check_steps, err);
}

bool check_mailbox(engine *e, error *err) {
    if (!e->uses_graphs || e->config.stepping != STEP_AUTO || !e->catalog->expert_count) return true;
    if (backend_check_mailbox(e->backend)) return true;
    if (!e->backend->finish(e->backend, QUEUE_MAIN, err) && is_lost_in_trial(e, err)) return false;
    e->uses_graphs = false;
    e->given_up = "the mailbox";
    log_line(
        "notice: a running kernel does not see the host's writes here, so the host steps each layer, which is slower");
    return true;
}

static bool capture_graph(engine *e, step_kind kind, uint32_t count, error *err) {
    backend *b = e->backend;
    if (e->experts ? !experts_begin_capture(e->experts, kind, count) : kind != STEP_PLAIN) return true;
    model_input input = decode_input(e, count);
    b->begin_capture(b);
    model_forward(e->model, &input);
    if (e->experts) experts_end_capture(e->experts);
    return (e->graphs[kind][count - 1] = b->end_capture(b, err)) != NULL;
}

static bool capture_each_graph(engine *e, error *err) {
    if (!e->uses_graphs) return true;
    e->backend->destroy_graphs(e->backend);
    for (uint32_t count = 1; count <= e->plan.model.step_tokens; count++) {
        if (!capture_graph(e, STEP_PLAIN, count, err) || !capture_graph(e, STEP_PREDICTING, count, err)) return false;
    }
    return true;
}

bool capture_graphs(engine *e, error *err) {
    return settle_stepping(e, capture_each_graph, err);
}
