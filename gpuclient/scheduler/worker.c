/* The thread that owns the engine. It alternates between one prompt's turn and decode steps for every answer. */
#include "scheduler/internal.h"

#include <stdlib.h>

/* While a prompt is in progress, the other streams get this share of the time that its turns take. */
enum { DECODE_SHARE_DIVISOR = 4 };
#define REPORT_PERIOD_NS (250 * NS_PER_MS)
#define TENDING_DELAY_NS (2 * NS_PER_MS)
#define RECONNECT_PERIOD_NS (200 * NS_PER_MS)

static uint32_t sequence_count(const scheduler *s) {
    return s->plan->model.sequence_count;
}

/* These three are called with the lock held. */
static void free_sequence(scheduler *s, uint32_t sequence) {
    job_retire(s->running[sequence]);
    s->running[sequence] = NULL;
    s->status.sequences[sequence].is_busy = false;
}

uint32_t free_cancelled(scheduler *s) {
    uint32_t idle_mask = 0;
    for (uint32_t i = 0; i < sequence_count(s); i++) {
        const job *j = s->running[i];
        if (j && j != s->spanning && (j->is_released || j->failure)) free_sequence(s, i);
        idle_mask |= (uint32_t)!s->running[i] << i;
    }
    return idle_mask;
}

void publish_progress(scheduler *s, job *j) {
    uint32_t token_count = s->reuse.sequences[j->progress.sequence].token_count;
    j->timings = j->progress;
    s->status.sequences[j->progress.sequence].token_count = token_count;
    s->status.most_sequence_tokens = MAX(s->status.most_sequence_tokens, token_count);
    s->status.saved_count = s->reuse.prompt_cache.count;
    s->status.saved_bytes = s->reuse.prompt_cache.used_pages * s->reuse.prompt_cache.page_bytes;
}

static void publish_engine(scheduler *s) {
    engine_stats stats = engine_report(s->engine);
    s->reported_ns = clock_now_ns();
    pthread_mutex_lock(&s->lock);
    s->status.engine = stats;
    engine_list_uses(s->engine, s->uses);
    pthread_mutex_unlock(&s->lock);
}

static job *admit_one(scheduler *s) {
    pthread_mutex_lock(&s->lock);
    uint32_t idle_mask = free_cancelled(s);
    job *j = idle_mask && s->status.waiting_count ? take_waiting(s, 0) : NULL;
    if (j) {
        j->start_ns = clock_now_ns();
        j->progress.sequence = reuse_choose_sequence(&s->reuse, &j->prompt, idle_mask);
        s->running[j->progress.sequence] = j;
        s->status.sequences[j->progress.sequence].is_busy = true;
        s->status.job_count++;
    }
    pthread_mutex_unlock(&s->lock);
    return j;
}

static bool admit_jobs(scheduler *s, error *err) {
    for (job *j; (j = admit_one(s));) {
        if (!reuse_begin(&s->reuse, j->progress.sequence, &j->prompt, j->reuses_prefix, err)) return false;
        recognise_retry(s, j);
        j->progress.reused_tokens = engine_position(s->engine, j->progress.sequence);
        pthread_mutex_lock(&s->lock);
        s->status.reused_tokens += j->progress.reused_tokens;
        publish_progress(s, j);
        pthread_mutex_unlock(&s->lock);
    }
    return true;
}

/* A value that is not finite may lie anywhere in the sequence's KV and state, so none of that is reused. */
static void fail_broken_job(scheduler *s, job *j, const error *cause) {
    reuse_forget(&s->reuse, j->progress.sequence);
    pthread_mutex_lock(&s->lock);
    publish_progress(s, j);
    job_fail(j, JOB_BROKEN, cause->message);
    free_sequence(s, j->progress.sequence);
    pthread_mutex_unlock(&s->lock);
}

bool advance_job(scheduler *s, job *j, uint32_t row, bool has_candidates, error *err) {
    error cause;
    if (!sampler_check_logits(engine_candidates(s->engine, row), &cause)) {
        fail_broken_job(s, j, &cause);
        return true;
    }
    reply_token picked;
    if (!has_candidates || !reply_pick(j->answer, engine_candidates(s->engine, row), &picked)) {
        const float *logits = engine_logits(s->engine, row, err);
        if (!logits) return false;
        reply_pick_row(j->answer, logits, &picked);
    }
    uint64_t elapsed_ns = clock_now_ns() - j->start_ns;
    if (j->next_token == NO_TOKEN) j->progress.prompt_ns = elapsed_ns;
    j->progress.answer_ns = elapsed_ns - j->progress.prompt_ns;
    j->progress.answer_tokens = reply_token_count(j->answer);
    j->next_token = picked.token;
    queued_step *copy = picked.finish == FINISH_ERROR ? NULL : copy_step(&picked);
    if (copy) copy->timings = j->progress;
    if (picked.finish) publish_engine(s); /* so that whoever sees the end sees figures that include it */

    pthread_mutex_lock(&s->lock);
    s->status.answer_tokens += picked.token != NO_TOKEN;
    publish_progress(s, j);
    copy ? job_push(j, copy)
         : job_fail(j, JOB_BROKEN, picked.finish == FINISH_ERROR ? picked.failure : "out of memory");
    if (picked.finish || !copy) free_sequence(s, j->progress.sequence);
    pthread_mutex_unlock(&s->lock);
    return true;
}

static bool run_step(scheduler *s, bool *has_run, error *err) {
    uint32_t sequences[MOST_STEP_TOKENS], tokens[MOST_STEP_TOKENS], count = 0;
    bool has_candidates[MOST_STEP_TOKENS];
    for (uint32_t i = 0; i < sequence_count(s); i++) {
        const job *j = s->running[i];
        if (!j || j->next_token == NO_TOKEN) continue;
        has_candidates[count] = reply_adjust(j->answer, engine_adjustments(s->engine, count));
        sequences[count] = i;
        tokens[count++] = j->next_token;
    }
    *has_run = count > 0;
    if (!count) return true;
    uint64_t start_ns = clock_now_ns();
    if (!engine_step(s->engine, sequences, tokens, count, err)) return false;
    pthread_mutex_lock(&s->lock);
    s->status.step_count++;
    s->status.step_tokens += count;
    s->status.step_ns += clock_now_ns() - start_ns;
    pthread_mutex_unlock(&s->lock);

    for (uint32_t row = 0; row < count; row++) reuse_append(&s->reuse, sequences[row], &tokens[row], 1);
    for (uint32_t row = 0; row < count; row++) {
        if (!advance_job(s, s->running[sequences[row]], row, has_candidates[row], err)) return false;
    }
    return true;
}

bool run_round(scheduler *s, error *err) {
    if (!admit_jobs(s, err)) return false;
    if (!s->spanning) s->turn_start_ns = clock_now_ns();
    if (!run_prefill_turn(s, err)) return false;
    uint64_t now_ns = clock_now_ns(), until_ns = now_ns + (now_ns - s->turn_start_ns) / DECODE_SHARE_DIVISOR;
    for (bool has_run = true; has_run; has_run = has_run && clock_now_ns() < until_ns) {
        if (!admit_jobs(s, err) || !run_step(s, &has_run, err)) return false;
    }
    if (clock_now_ns() - s->reported_ns > REPORT_PERIOD_NS) publish_engine(s);
    return true;
}

/* Fails the jobs, and waits until the engine can run again, if ever. */
static void sit_out_failure(scheduler *s, const error *cause) {
    uint32_t touched_mask = 0;
    bool is_lost = engine_is_lost(s->engine);
    pthread_mutex_lock(&s->lock);
    if (!s->is_stopping) log_line("error: %s", cause->message);
    for (uint32_t i = 0; i < sequence_count(s); i++) touched_mask |= (uint32_t)(s->running[i] != NULL) << i;
    if (!s->is_stopping) fail_all_jobs(s, cause->message);
    free_cancelled(s);
    while (!is_lost && !s->is_stopping && !s->status.is_ready) {
        wait_until(&s->wake, &s->lock, clock_now_ns() + RECONNECT_PERIOD_NS);
        pthread_mutex_unlock(&s->lock);
        error why;
        bool is_back = engine_recover(s->engine, &why);
        for (uint32_t i = 0; is_back && i < sequence_count(s); i++) {
            is_back = !(touched_mask >> i & 1) || reuse_recover(&s->reuse, i, &why);
        }
        if (is_back) log_line("notice: ready again");
        is_lost = !is_back && engine_is_lost(s->engine);
        pthread_mutex_lock(&s->lock);
        s->status.is_ready = is_back && !s->is_stopping;
        if (!is_back) s->status.outage = why;
    }
    s->status.is_lost = is_lost;
    s->is_stopping |= is_lost;
    pthread_mutex_unlock(&s->lock);
    if (is_lost && s->on_loss) s->on_loss();
}

static bool is_idle(scheduler *s) {
    return free_cancelled(s) == (1u << sequence_count(s)) - 1 && !s->status.waiting_count;
}

/* False once the scheduler is stopping. */
static bool await_work(scheduler *s) {
    pthread_mutex_lock(&s->lock);
    for (uint64_t next_ns = clock_now_ns() + TENDING_DELAY_NS; is_idle(s) && !s->is_stopping;) {
        if (clock_now_ns() < next_ns) {
            wait_until(&s->wake, &s->lock, next_ns);
            continue;
        }
        pthread_mutex_unlock(&s->lock);
        error err;
        if (!engine_idle(s->engine, &next_ns, &err)) sit_out_failure(s, &err);
        if (clock_now_ns() - s->reported_ns > REPORT_PERIOD_NS) publish_engine(s);
        pthread_mutex_lock(&s->lock);
    }
    bool goes_on = !s->is_stopping;
    pthread_mutex_unlock(&s->lock);
    return goes_on;
}

void *run_worker(void *argument) {
    scheduler *s = argument;
    for (error err; await_work(s);) {
        if (!run_round(s, &err)) sit_out_failure(s, &err);
    }
    return NULL;
}
