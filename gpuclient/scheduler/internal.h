/* Private to this module. */
#pragma once

#include "scheduler/reuse/reuse.h"
#include "scheduler/scheduler.h"

#include <pthread.h>

/* A step with its own copy of all that it points to, in the same allocation. */
typedef struct queued_step {
    struct queued_step *next;
    size_t bytes;
    reply_token step;
    job_timings timings;
} queued_step;

struct job {
    scheduler *scheduler;
    prompt_outline prompt;
    bool reuses_prefix;

    /* The worker's alone, once submitted. */
    reply *answer;
    uint32_t next_token; /* NO_TOKEN during the prompt */
    uint64_t start_ns;
    uint32_t most_span_tokens; /* or 0 for the plan's */
    job_timings progress;

    /* Under the scheduler's lock. The job is freed once it is both released and out of the scheduler's hands. */
    pthread_cond_t changed;
    queued_step *first, *last, *given;
    size_t unread_bytes;
    job_timings timings;
    job_failure failure;
    error cause;
    bool is_released, is_retired;
};

/* A prompt whose client left during a span. */
typedef struct {
    uint64_t hash;
    uint32_t awaited_tokens; /* the work that was done while the client waited */
} abandoned_prompt;

struct scheduler {
    engine *engine;
    const plan *plan;
    void (*on_loss)(void);
    pthread_t worker;
    bool has_worker;

    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool is_stopping;
    job *waiting[MOST_WAITING_JOBS];
    job *running[MOST_SEQUENCES]; /* by sequence; only the worker changes it */
    scheduler_status status;
    expert_uses *uses;
    size_t use_count, unread_bytes;

    /* The worker's alone. */
    reuse reuse;
    uint32_t last_prompted;
    job *spanning; /* whose span of several ubatches is running or paused, and keeps its sequence; or NULL */
    uint32_t span_tokens;
    abandoned_prompt abandoned[MOST_SEQUENCES]; /* the latest of each sequence */
    uint64_t turn_start_ns, reported_ns;
};

/* job.c. All but copy_step are called with the lock held. */
queued_step *copy_step(const reply_token *picked);
void job_push(job *j, queued_step *picked);
void job_fail(job *j, job_failure why, const char *cause);
void job_retire(job *j);
void init_monotonic_condition(pthread_cond_t *condition);
void wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline_ns);

/* scheduler.c, with the lock held. */
job *take_waiting(scheduler *s, uint32_t index);
void fail_all_jobs(scheduler *s, const char *cause);

/* worker.c. free_cancelled returns the mask of idle sequences; it and publish_progress need the lock held. */
void *run_worker(void *argument);
uint32_t free_cancelled(scheduler *s);
void publish_progress(scheduler *s, job *j);
/* From the engine's results in `row`. It may end the job. */
bool advance_job(scheduler *s, job *j, uint32_t row, bool has_candidates, error *err);
/* Admits jobs, and gives a prompt its turn and the answers theirs. A paused span calls it too, one level deep. */
bool run_round(scheduler *s, error *err);

/* prefill.c. The first is for a job that has just been admitted. */
void recognise_retry(scheduler *s, job *j);
bool run_prefill_turn(scheduler *s, error *err);
