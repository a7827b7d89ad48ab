/* Decode steps. Each answering job runs its last token, and then any drafts of those that follow. Tokens are picked
 * from the rows as if each had a step to itself, until a pick differs from the draft. So drafts change no answer. */
#include "scheduler/internal.h"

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
static bool advance_run(scheduler *s, job_run *run, error *err) {
    job *j = run->j;
    uint32_t sequence = j->progress.sequence, kept_count = 0;
    j->progress.draft_tokens += run->token_count - 1;
    for (bool goes_on = true; goes_on;) {
        uint32_t index = kept_count++, row = run->first_row + index;
        reuse_append(&s->reuse, sequence, &run->tokens[index], 1);
        if (index) confirm_draft(s, j, row);
        if (!advance_job(s, j, row, err)) return false;
        if (s->running[sequence] != j) break;
        judge_drafts(s, run, index);
        goes_on = kept_count < run->token_count && j->next_token == run->tokens[kept_count];
    }
    bool is_forgotten = s->reuse.sequences[sequence].token_count == 0;
    if (!is_forgotten) engine_commit(s->engine, sequence, kept_count);
    return true;
}

bool run_step(scheduler *s, error *err) {
    job_run runs[MOST_SEQUENCES];
    uint64_t start_ns = clock_now_ns();
    uint32_t count = list_answering(s, runs);
    timed_drafts timed;
    if (!draft_runs(s, runs, count, &timed, err) || !step_engine(s, runs, count, err)) return false;
    uint64_t elapsed_ns = clock_now_ns() - start_ns;
    timed.step_ns = elapsed_ns - timed.rounds_ns;
    step_cost_note(&s->step_costs[count - 1], timed);
    pthread_mutex_lock(&s->lock);
    s->status.step_count++;
    s->status.step_tokens += count;
    s->status.draft_tokens += timed.draft_count;
    s->status.step_ns += elapsed_ns;
    pthread_mutex_unlock(&s->lock);

    for (uint32_t i = 0; i < count; i++) {
        if (!advance_run(s, &runs[i], err)) return false;
    }
    return true;
}
