/* The picking of a job's next token from a row of the engine's results, and passing it on. */
#include "scheduler/internal.h"

#include <string.h>

void prepare_pick(scheduler *s, job *j, uint32_t row) {
    j->uses_candidates = j->source.kind->adjust(j->source.state, engine_adjustments(s->engine, row));
}

/* The row's candidates were selected before the drafts ahead of it were picked. They no longer serve if those picks
 * have changed the adjustments, as they do under a penalty. */
void confirm_draft(scheduler *s, job *j, uint32_t row) {
    const adjustment_list *used = engine_adjustments(s->engine, row);
    adjustment_list now;
    j->uses_candidates = j->source.kind->adjust(j->source.state, &now) && now.count == used->count &&
                         memcmp((const uint8_t *)now.items, used->items, now.count * sizeof *now.items) == 0;
    j->progress.kept_draft_tokens++;
    pthread_mutex_lock(&s->lock);
    s->status.step_tokens++;
    s->status.kept_draft_tokens++;
    pthread_mutex_unlock(&s->lock);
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
