/* What other threads do: start and stop the worker, queue jobs for it, and read what it has published. */
#include "base/thread.h"
#include "scheduler/internal.h"

#include <stdlib.h>
#include <string.h>

scheduler *scheduler_start(engine *e, void (*on_loss)(void), error *err) {
    scheduler *s = alloc_zeroed(sizeof *s, err);
    if (!s) return NULL;
    s->engine = e;
    s->on_loss = on_loss;
    s->plan = engine_plan(e);
    s->status = (scheduler_status){.is_ready = true, .engine = engine_report(e)};
    pthread_mutex_init(&s->lock, NULL);
    init_monotonic_condition(&s->wake);
    const catalog *c = s->plan->experts.catalog;
    s->use_count = c ? (size_t)c->layer_count * c->expert_count : 0;
    if ((s->uses = alloc_array(s->use_count, sizeof *s->uses, err)) && reuse_open(&s->reuse, e, err)) {
        engine_list_uses(e, s->uses);
        s->has_worker = thread_start(&s->worker, run_worker, s, err);
        if (s->has_worker) return s;
    }
    scheduler_destroy(s);
    return NULL;
}

job *take_waiting(scheduler *s, uint32_t index) {
    job *j = s->waiting[index];
    for (s->status.waiting_count--; index < s->status.waiting_count; index++) s->waiting[index] = s->waiting[index + 1];
    return j;
}

void fail_all_jobs(scheduler *s, const char *cause) {
    s->status.is_ready = false;
    error_set(&s->status.outage, "%s", cause);
    for (int i = 0; i < MOST_SEQUENCES; i++) {
        if (s->running[i]) job_fail(s->running[i], JOB_UNAVAILABLE, cause);
    }
    while (s->status.waiting_count) {
        job *j = take_waiting(s, s->status.waiting_count - 1);
        job_fail(j, JOB_UNAVAILABLE, cause);
        job_retire(j);
    }
}

void scheduler_stop(scheduler *s) {
    pthread_mutex_lock(&s->lock);
    s->is_stopping = true;
    fail_all_jobs(s, "the server is stopping");
    pthread_cond_signal(&s->wake);
    pthread_mutex_unlock(&s->lock);
    engine_interrupt(s->engine);
}

void scheduler_destroy(scheduler *s) {
    if (!s) return;
    scheduler_stop(s);
    if (s->has_worker) pthread_join(s->worker, NULL);
    reuse_close(&s->reuse);
    pthread_cond_destroy(&s->wake);
    pthread_mutex_destroy(&s->lock);
    free(s->uses);
    free(s);
}

static job_failure check_prompt(const plan *p, const token_list *tokens, error *err) {
    if (tokens->count >= p->model.context) {
        error_set(err,
                  "the prompt of %zu tokens exceeds the available context size of %u, which must hold the answer too",
                  tokens->count, p->model.context);
        return JOB_TOO_LONG;
    }
    for (size_t i = 0; i < tokens->count; i++) {
        if (tokens->ids[i] < p->facts.vocabulary) continue;
        error_set(err, "the token %u is past the vocabulary of %u", tokens->ids[i], p->facts.vocabulary);
        return JOB_INVALID;
    }
    return tokens->count || error_set(err, "the prompt is empty") ? JOB_FINE : JOB_INVALID;
}

static job_failure enqueue(scheduler *s, job *j, error *err) {
    job_failure why = JOB_FINE;
    pthread_mutex_lock(&s->lock);
    if (!s->status.is_ready) {
        why = JOB_UNAVAILABLE;
        *err = s->status.outage;
    } else if (s->status.waiting_count == MOST_WAITING_JOBS) {
        why = JOB_QUEUE_FULL;
        error_set(err, "%d requests are waiting already, which is the limit; try again later", MOST_WAITING_JOBS);
    } else {
        s->waiting[s->status.waiting_count++] = j;
        pthread_cond_signal(&s->wake);
    }
    pthread_mutex_unlock(&s->lock);
    return why;
}

job *scheduler_submit(scheduler *s, const chat_prompt *prompt, reply *answer, uint32_t owner, bool reuses_prefix,
                      job_failure *why, error *err) {
    *why = check_prompt(s->plan, &prompt->tokens, err);
    job *j = *why ? NULL : alloc_zeroed(sizeof *j, err);
    if (!j) {
        if (!*why) *why = JOB_BROKEN;
        reply_destroy(answer);
        return NULL;
    }
    *j = (job){.scheduler = s, .reuses_prefix = reuses_prefix, .answer = answer, .next_token = NO_TOKEN};
    init_monotonic_condition(&j->changed);
    *why = outline_prompt(&j->prompt, prompt, owner, err) ? enqueue(s, j, err) : JOB_BROKEN;
    if (!*why) return j;
    j->is_released = true;
    job_retire(j);
    return NULL;
}

scheduler_status scheduler_report(scheduler *s) {
    pthread_mutex_lock(&s->lock);
    scheduler_status status = s->status;
    pthread_mutex_unlock(&s->lock);
    return status;
}

void scheduler_list_uses(scheduler *s, expert_uses *out) {
    pthread_mutex_lock(&s->lock);
    if (s->use_count) memcpy(out, s->uses, s->use_count * sizeof *out);
    pthread_mutex_unlock(&s->lock);
}
