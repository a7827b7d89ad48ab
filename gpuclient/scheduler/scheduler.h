/* Runs many requests on one loaded engine, on a thread of its own: continuous batching over the engine's sequences, a
 * bounded queue beyond them, and reuse of what earlier requests left behind. Any thread may call these, and none of
 * them but job_next and scheduler_destroy waits for the model. */
#pragma once

#include "engine/engine.h"
#include "text/reply/reply.h"

/* Steps wait in memory until they are read. Once all together take SHARED_UNREAD_BYTES, a job that has more than
 * OWN_UNREAD_BYTES of them fails as JOB_BROKEN. */
enum { MOST_WAITING_JOBS = 128, SHARED_UNREAD_BYTES = 8 << 20, OWN_UNREAD_BYTES = 32 << 10 };

typedef struct scheduler scheduler;

/* Takes the plan's checkpoints and saved conversations. Until scheduler_destroy, other threads may use only the
 * engine's file, plan and device name. `on_loss`, unless NULL, is called on the scheduler's thread once is_lost is set.
 */
scheduler *scheduler_start(engine *e, void (*on_loss)(void), error *err);
/* Fails every job as JOB_UNAVAILABLE, now, and refuses later ones. */
void scheduler_stop(scheduler *s);
/* Stops, and waits for the ubatch or step that is running. Every job must have been released. */
void scheduler_destroy(scheduler *s);

/* ---- A request. One thread at a time for each job. */

typedef struct job job;

typedef enum {
    JOB_FINE,
    JOB_TOO_LONG, /* the prompt leaves no room in a sequence for an answer */
    JOB_INVALID,  /* the prompt is empty, or has an id past the vocabulary */
    JOB_QUEUE_FULL,
    JOB_UNAVAILABLE, /* the daemon or the device has failed, or the scheduler has stopped */
    JOB_BROKEN /* a lack of memory, a reader that has stalled, logits that are not finite, or the reply's FINISH_ERROR
                */
} job_failure;

/* Takes `answer`, even when it fails, and copies what it needs of the prompt: the tokens and the four boundaries, which
 * are 0 for plain text. Without `reuses_prefix` the whole prompt is processed. A job reuses only what jobs of the
 * same `owner` have left, since the reuse would tell it their prompts. */
job *scheduler_submit(scheduler *s, const chat_prompt *prompt, reply *answer, uint32_t owner, bool reuses_prefix,
                      job_failure *why, error *err);
/* Also cancels an unfinished job, whose sequence is free after the ubatch or step that is running. */
void job_release(job *j);

typedef struct {
    uint32_t sequence;
    uint32_t reused_tokens, prompt_tokens; /* the second counts only those processed so far */
    uint32_t answer_tokens;
    uint64_t prompt_ns, answer_ns; /* from taking a sequence to the first token, and from there to the latest */
} job_timings;

typedef struct {
    const reply_token *step; /* NULL when none came in time, or on a failure; valid until the next call on the job */
    job_failure failure;
    error cause;
    job_timings timings; /* as of that step, or else of now */
} job_update;

/* Gives each token's step in order. The job is over after a step whose `finish` is set, or a failure, which comes only
 * after the steps before it. */
void job_next(job *j, uint64_t timeout_ns, job_update *out);

/* ---- Watching. */

typedef struct {
    bool is_ready; /* false while the daemon is away, and for good once the card is lost */
    bool is_lost;  /* then only a new process can use the card */
    error outage;
    uint32_t waiting_count;
    struct {
        bool is_busy;
        uint32_t token_count;
    } sequences[MOST_SEQUENCES];
    uint32_t saved_count; /* conversations in --cache-ram */
    uint64_t saved_bytes;

    /* Totals. The times are those spent in the engine, and a step's tokens are those of all its sequences. */
    uint64_t job_count, reused_tokens, prompt_tokens, prompt_ns, answer_tokens, step_count, step_tokens, step_ns;
    uint32_t most_sequence_tokens;
    engine_stats engine; /* up to a quarter of a second old while jobs run, as are the uses below */
} scheduler_status;

scheduler_status scheduler_report(scheduler *s);
/* Fills [layer_count][expert_count] of plan.experts.catalog, which is NULL in a dense model. */
void scheduler_list_uses(scheduler *s, expert_uses *out);
