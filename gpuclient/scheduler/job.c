/* A request's end of the scheduler: the steps that wait to be read, and who frees it. */
#include "scheduler/internal.h"

#include <stdlib.h>
#include <string.h>

void init_monotonic_condition(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline_ns) {
    struct timespec deadline = {(time_t)(deadline_ns / NS_PER_SECOND), (long)(deadline_ns % NS_PER_SECOND)};
    pthread_cond_timedwait(condition, lock, &deadline);
}

static slice copy_text(char **to, slice text) {
    if (text.size) memcpy(*to, text.data, text.size);
    *to += text.size;
    return (slice){*to - text.size, text.size};
}

queued_step *copy_step(const reply_token *picked) {
    size_t event_bytes = picked->event_count * sizeof *picked->events,
           top_bytes = picked->top_count * sizeof *picked->top;
    size_t bytes = sizeof(queued_step) + event_bytes + top_bytes + picked->stop_word.size;
    for (size_t i = 0; i < picked->event_count; i++) bytes += picked->events[i].text.size;
    queued_step *copy = malloc(bytes);
    if (!copy) return NULL;

    reply_event *events = (reply_event *)(copy + 1);
    char *rest = (char *)(events + picked->event_count);
    *copy = (queued_step){.bytes = bytes, .step = *picked};
    copy->step.events = events;
    copy->step.top = (const token_logprob *)copy_text(&rest, (slice){(const char *)picked->top, top_bytes}).data;
    copy->step.stop_word = copy_text(&rest, picked->stop_word);
    for (size_t i = 0; i < picked->event_count; i++) {
        events[i] = picked->events[i];
        events[i].text = copy_text(&rest, picked->events[i].text);
    }
    return copy;
}

void job_push(job *j, queued_step *picked) {
    if (j->scheduler->unread_bytes > SHARED_UNREAD_BYTES && j->unread_bytes > OWN_UNREAD_BYTES)
        job_fail(j, JOB_BROKEN, "the client has stopped reading the answer");
    if (j->failure) {
        free(picked);
        return;
    }
    j->unread_bytes += picked->bytes;
    j->scheduler->unread_bytes += picked->bytes;
    *(j->first ? &j->last->next : &j->first) = picked;
    j->last = picked;
    pthread_cond_signal(&j->changed);
}

void job_fail(job *j, job_failure why, const char *cause) {
    if (j->failure) return;
    j->failure = why;
    error_set(&j->cause, "%s", cause);
    pthread_cond_signal(&j->changed);
}

/* Frees the step that was given last. */
static queued_step *give_step(job *j) {
    free(j->given);
    if (!(j->given = j->first)) return NULL;
    j->first = j->first->next;
    j->unread_bytes -= j->given->bytes;
    j->scheduler->unread_bytes -= j->given->bytes;
    return j->given;
}

static void free_if_unowned(job *j) {
    if (!j->is_released || !j->is_retired) return;
    while (give_step(j)) continue;
    pthread_cond_destroy(&j->changed);
    free(j);
}

void job_retire(job *j) {
    reply_destroy(j->answer);
    free(j->prompt.tokens);
    j->is_retired = true;
    free_if_unowned(j);
}

void job_release(job *j) {
    if (!j) return;
    scheduler *s = j->scheduler;
    pthread_mutex_lock(&s->lock);
    uint32_t index = 0;
    while (index < s->status.waiting_count && s->waiting[index] != j) index++;
    j->is_released = true;
    index < s->status.waiting_count ? job_retire(take_waiting(s, index)) : free_if_unowned(j);
    pthread_mutex_unlock(&s->lock);
}

void job_next(job *j, uint64_t timeout_ns, job_update *out) {
    uint64_t now_ns = clock_now_ns(), deadline_ns = now_ns + MIN(timeout_ns, UINT64_MAX / 2);
    pthread_mutex_t *lock = &j->scheduler->lock;
    pthread_mutex_lock(lock);
    for (; !j->first && !j->failure && now_ns < deadline_ns; now_ns = clock_now_ns())
        wait_until(&j->changed, lock, deadline_ns);

    out->step = give_step(j) ? &j->given->step : NULL;
    out->timings = j->given ? j->given->timings : j->timings;
    out->failure = j->given ? JOB_FINE : j->failure;
    out->cause.message[0] = 0;
    if (out->failure) out->cause = j->cause;
    pthread_mutex_unlock(lock);
}
