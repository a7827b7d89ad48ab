/* Drafting by the model's own head. All rounds are queued at once, each as a graph of its own, and the host waits only
 * for the last. To the experts they are one step. */
#include "engine/internal.h"

static void queue_inputs(const device_state *d, const model_input *input) {
    small_copies inputs = drafter_list_inputs(d->model, input);
    if (d->experts) experts_list_step_inputs(d->experts, &inputs);
    d->backend->copy_small(d->backend, &inputs);
}

static backend_graph *capture_round(device_state *d, const model_input *input, uint32_t round, error *err) {
    if (d->experts) experts_begin_capture(d->experts, STEP_PLAIN, input->token_count);
    d->backend->begin_capture(d->backend);
    if (round == 0) queue_inputs(d, input);
    drafter_forward(d->model, input, round);
    backend_graph *graph = d->backend->end_capture(d->backend, err);
    if (d->experts) experts_end_capture(d->experts);
    return graph;
}

bool capture_drafting(engine *e, error *err) {
    device_state *d = &e->device;
    bool ok = true;
    if (d->experts) experts_set_drafting(d->experts, true);
    for (uint32_t count = 1; count <= e->plan.model.sequence_count; count++) {
        model_input input = decode_input(e, count);
        for (uint32_t round = 0; ok && round < drafter_most_rounds(&e->plan.model, count); round++) {
            d->round_graphs[count - 1][round] = capture_round(d, &input, round, err);
            ok = d->round_graphs[count - 1][round] != NULL;
        }
    }
    if (d->experts) experts_set_drafting(d->experts, false);
    return ok;
}

static void queue_rounds(const device_state *d, const model_input *input, uint32_t first, uint32_t end) {
    for (uint32_t round = first; round < end; round++) drafter_forward(d->model, input, round);
}

/* As in a decode step, the fills start before a pass that the host steps, and a round that halted is queued again. */
static bool run_rounds(const device_state *d, const model_input *input, uint32_t round_count, error *err) {
    uint32_t token_count = round_count * input->token_count;
    if (d->experts) experts_begin_step(d->experts, token_count);
    for (uint32_t round = 0; d->uses_graphs && round < round_count; round++)
        d->backend->launch(d->backend, d->round_graphs[input->token_count - 1][round]);
    if (!d->uses_graphs) queue_inputs(d, input);
    if (d->experts) experts_tend_cache(d->experts);
    if (!d->uses_graphs) queue_rounds(d, input, 0, round_count);
    if (!d->experts) return d->backend->finish(d->backend, QUEUE_MAIN, err);
    for (;;) {
        bool must_resume;
        experts_queue_read_back(d->experts);
        if (!experts_end_step(d->experts, token_count, (1u << token_count) - 1, &must_resume, err)) return false;
        if (!must_resume) return true;
        queue_rounds(d, input, drafter_finished_rounds(d->model, input->token_count), round_count);
    }
}

static bool check_rounds(const engine *e, const token_run *runs, uint32_t run_count, uint32_t round_count, error *err) {
    uint32_t most = drafter_most_rounds(&e->plan.model, run_count);
    if (round_count == 0 || round_count > most)
        return error_set(err, "drafting has %u rounds, and the plan allows 1 to %u", round_count, most);
    for (const token_run *run = runs; run < runs + run_count; run++) {
        uint32_t position = e->device.positions[run->sequence];
        if (run->token_count != 1 || position == 0 || round_count >= e->plan.model.context - position)
            return error_set(err, "sequence %u cannot take %u drafts after %u tokens", run->sequence, round_count,
                             position + run->token_count);
    }
    return true;
}

bool engine_draft(engine *e, const token_run *runs, uint32_t run_count, uint32_t round_count, head_drafts *out,
                  error *err) {
    device_state *d = &e->device;
    if (!check_runs(e, runs, run_count, err) || !check_rounds(e, runs, run_count, round_count, err)) return false;
    uint32_t tokens[MOST_SEQUENCES];
    token_position positions[MOST_SEQUENCES];
    for (uint32_t i = 0; i < run_count; i++) {
        tokens[i] = runs[i].tokens[0];
        positions[i] = (token_position){.sequence = runs[i].sequence, .position = d->positions[runs[i].sequence]};
    }
    model_input input = decode_input(e, run_count);
    input.tokens = tokens;
    input.positions = positions;
    drafter_stage(d->model, &input);

    if (d->experts) experts_set_drafting(d->experts, true);
    bool ok = run_rounds(d, &input, round_count, err);
    if (d->experts) experts_set_drafting(d->experts, false);
    if (ok) drafter_read(d->model, run_count, out);
    return ok;
}

uint32_t engine_draft_token(const engine *e, uint32_t row) {
    return drafter_row_token(e->device.model, row);
}
