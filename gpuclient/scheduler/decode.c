/* Decode steps. Each answering job runs its last token, and then any drafts of those that follow. Tokens are picked
 * from the rows as if each had a step to itself, until a pick differs from the draft. So drafts change no answer. */
#include "scheduler/internal.h"

#include <string.h>

/* A job's part of a step. */
typedef struct {
    job *j;
    found_drafts found;
    uint32_t first_row, token_count, tokens[MOST_STEP_TOKENS];
} job_run;

bool is_answering(const job *j) {
    return j && j->next_token != NO_TOKEN && !j->defers_steps;
}

bool is_anyone_answering(const scheduler *s) {
    for (uint32_t i = 0; i < sequence_count(s); i++) {
        if (is_answering(s->running[i])) return true;
    }
    return false;
}

/* ---- Before the step. */

/* The first row moves on by one sequence at each step. No result may depend on its row, and this way any run of several
 * jobs would show one that did. */
static uint32_t list_answering(const scheduler *s, job_run runs[MOST_SEQUENCES]) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < sequence_count(s); i++) {
        job *j = s->running[(s->status.step_count + i) % sequence_count(s)];
        if (is_answering(j)) runs[count++] = (job_run){.j = j};
    }
    return count;
}

static found_drafts find_drafts(const scheduler *s, const job *j) {
    const model_settings *limits = &s->plan->model;
    const conversation *c = &s->reuse.sequences[j->progress.sequence];
    uint32_t most = MIN(limits->run_tokens, limits->context - c->token_count);
    if (most <= 1 || !j->source.takes_drafts) return (found_drafts){0};
    return look_up_drafts(c->tokens, c->token_count, j->next_token, most - 1);
}

/* Returns the number of drafts. */
static uint32_t fill_runs(const scheduler *s, job_run *runs, uint32_t count) {
    uint32_t draft_counts[MOST_SEQUENCES], room = s->plan->model.step_tokens - count, row = 0;
    draft_offer offers[MOST_SEQUENCES];
    for (uint32_t i = 0; i < count; i++) {
        if (room) runs[i].found = find_drafts(s, runs[i].j);
        offers[i] = draft_offer_of(&runs[i].found, &runs[i].j->drafting, s->config.draft_bounds);
    }
    choose_draft_counts(draft_counts, offers, count, room, &s->step_costs, s->config.draft_bounds);
    for (uint32_t i = 0; i < count; i++) {
        job_run *run = &runs[i];
        run->first_row = row;
        run->token_count = 1 + draft_counts[i];
        run->tokens[0] = run->j->next_token;
        memcpy(run->tokens + 1, run->found.tokens, draft_counts[i] * sizeof *run->tokens);
        row += run->token_count;
    }
    return row - count;
}

static bool step_engine(scheduler *s, const job_run *runs, uint32_t count, error *err) {
    token_run asked[MOST_SEQUENCES];
    for (uint32_t i = 0; i < count; i++) {
        const job_run *run = &runs[i];
        for (uint32_t t = 0; t < run->token_count; t++) prepare_pick(s, run->j, run->first_row + t);
        asked[i] =
            (token_run){.sequence = run->j->progress.sequence, .tokens = run->tokens, .token_count = run->token_count};
    }
    return engine_step(s->engine, asked, count, err);
}

/* ---- After it. */

/* Passes on a token from each row that followed only right drafts. The job may have ended afterwards. */
static bool advance_run(scheduler *s, const job_run *run, error *err) {
    job *j = run->j;
    uint32_t sequence = j->progress.sequence, kept_count = 0;
    j->progress.draft_tokens += run->token_count - 1;
    for (bool goes_on = true; goes_on;) {
        uint32_t index = kept_count++, row = run->first_row + index;
        reuse_append(&s->reuse, sequence, &run->tokens[index], 1);
        if (index) confirm_draft(s, j, row);
        if (!advance_job(s, j, row, err)) return false;
        if (s->running[sequence] != j || index == run->found.count) break;
        bool is_right = j->next_token == run->found.tokens[index];
        draft_record_note(&j->drafting, run->found.match_tokens + index, is_right);
        goes_on = is_right && kept_count < run->token_count;
    }
    bool is_forgotten = s->reuse.sequences[sequence].token_count == 0;
    if (!is_forgotten) engine_commit(s->engine, sequence, kept_count);
    return true;
}

bool run_step(scheduler *s, error *err) {
    job_run runs[MOST_SEQUENCES];
    uint64_t start_ns = clock_now_ns();
    uint32_t count = list_answering(s, runs), draft_count = fill_runs(s, runs, count);
    if (!step_engine(s, runs, count, err)) return false;
    uint64_t elapsed_ns = clock_now_ns() - start_ns;
    step_costs_note(&s->step_costs, count, draft_count, elapsed_ns);
    pthread_mutex_lock(&s->lock);
    s->status.step_count++;
    s->status.step_tokens += count;
    s->status.draft_tokens += draft_count;
    s->status.step_ns += elapsed_ns;
    pthread_mutex_unlock(&s->lock);

    for (uint32_t i = 0; i < count; i++) {
        if (!advance_run(s, &runs[i], err)) return false;
    }
    return true;
}
