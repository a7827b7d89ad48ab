/* Decode steps, and the picking of each job's next token from a row of the engine's results. */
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

void prepare_pick(scheduler *s, job *j, uint32_t row) {
    j->uses_candidates = j->source.kind->adjust(j->source.state, engine_adjustments(s->engine, row));
}

/* The whole row is read back from the device only when the candidates do not settle the token. */
static bool pick_token(scheduler *s, job *j, uint32_t row, reply_token *picked, error *err) {
    const token_source *source = &j->source;
    if (j->uses_candidates && source->kind->pick(source->state, engine_candidates(s->engine, row), picked)) return true;
    const float *logits = engine_logits(s->engine, row, err);
    if (!logits) return false;
    source->kind->pick_row(source->state, logits, picked);
    return true;
}

static void end_broken_job(scheduler *s, job *j, const char *cause) {
    pthread_mutex_lock(&s->lock);
    publish_progress(s, j);
    job_fail(j, JOB_BROKEN, cause);
    free_sequence(s, j->progress.sequence);
    pthread_mutex_unlock(&s->lock);
}

static void pass_on(scheduler *s, job *j, const reply_token *picked) {
    uint64_t elapsed_ns = clock_now_ns() - j->start_ns;
    if (j->next_token == NO_TOKEN) j->progress.prompt_ns = elapsed_ns;
    j->progress.answer_ns = elapsed_ns - j->progress.prompt_ns;
    j->progress.answer_tokens += picked->token != NO_TOKEN;
    j->next_token = picked->token;
    if (picked->finish) publish_engine(s); /* so that whoever sees the end sees figures that include it */

    queued_token *copy = picked->finish == FINISH_ERROR ? NULL : copy_token(picked);
    if (!copy) {
        end_broken_job(s, j, picked->finish == FINISH_ERROR ? picked->failure : "out of memory");
        return;
    }
    copy->timings = j->progress;
    pthread_mutex_lock(&s->lock);
    s->status.answer_tokens += picked->token != NO_TOKEN;
    publish_progress(s, j);
    job_push(j, copy);
    if (picked->finish) free_sequence(s, j->progress.sequence);
    pthread_mutex_unlock(&s->lock);
}

bool advance_job(scheduler *s, job *j, uint32_t row, error *err) {
    error cause;
    if (!j->source.allows_not_finite && !sampler_check_logits(engine_candidates(s->engine, row), &cause)) {
        /* A value that is not finite may lie anywhere in the sequence's KV and state, so none of that is reused. */
        reuse_forget(&s->reuse, j->progress.sequence);
        end_broken_job(s, j, cause.message);
        return true;
    }
    reply_token picked;
    if (!pick_token(s, j, row, &picked, err)) return false;
    pass_on(s, j, &picked);
    return true;
}

/* The first row moves on by one sequence at each step. No result may depend on its row, and this way any run of several
 * jobs would show one that did. */
static uint32_t list_answering(const scheduler *s, job *rows[MOST_SEQUENCES]) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < sequence_count(s); i++) {
        job *j = s->running[(s->status.step_count + i) % sequence_count(s)];
        if (is_answering(j)) rows[count++] = j;
    }
    return count;
}

static bool step_engine(scheduler *s, job *const *rows, uint32_t count, error *err) {
    token_run runs[MOST_SEQUENCES];
    for (uint32_t row = 0; row < count; row++) {
        runs[row] = (token_run){.sequence = rows[row]->progress.sequence, .tokens = &rows[row]->next_token, .token_count = 1};
    }
    if (!engine_step(s->engine, runs, count, err)) return false;
    for (const token_run *run = runs; run < runs + count; run++) {
        engine_commit(s->engine, run->sequence, run->token_count);
        reuse_append(&s->reuse, run->sequence, run->tokens, run->token_count);
    }
    return true;
}

bool run_step(scheduler *s, error *err) {
    job *rows[MOST_SEQUENCES];
    uint32_t count = list_answering(s, rows);
    for (uint32_t row = 0; row < count; row++) prepare_pick(s, rows[row], row);
    uint64_t start_ns = clock_now_ns();
    if (!step_engine(s, rows, count, err)) return false;
    pthread_mutex_lock(&s->lock);
    s->status.step_count++;
    s->status.step_tokens += count;
    s->status.step_ns += clock_now_ns() - start_ns;
    pthread_mutex_unlock(&s->lock);

    for (uint32_t row = 0; row < count; row++) {
        if (!advance_job(s, rows[row], row, err)) return false;
    }
    return true;
}
