#include "experts/decode/mailbox_thread.h"

#include "base/thread.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

struct mailbox_thread {
    mailbox_host *answerer;
    pthread_t thread;
    pthread_mutex_t lock; /* held while answering */
    pthread_cond_t wake;
    atomic_bool is_needed, is_stopping, has_failed;
    error failure;
};

static void *watch_mailbox(void *argument) {
    mailbox_thread *t = argument;
    spinner idle = {0};
    while (!t->is_stopping && !t->has_failed) {
        bool has_request = mailbox_has_request(t->answerer);
        if (!has_request && (spinner_turn(&idle) || t->is_needed)) continue;
        pthread_mutex_lock(&t->lock);
        if (has_request) {
            bool ok = mailbox_begin_answer(t->answerer, &t->failure) && mailbox_end_answer(t->answerer, &t->failure);
            t->has_failed = !ok;
        } else if (!t->is_needed && !t->is_stopping) {
            pthread_cond_wait(&t->wake, &t->lock);
        }
        pthread_mutex_unlock(&t->lock);
        idle = (spinner){0};
    }
    return NULL;
}

static void release(mailbox_thread *t) {
    pthread_cond_destroy(&t->wake);
    pthread_mutex_destroy(&t->lock);
    free(t);
}

mailbox_thread *mailbox_thread_create(mailbox_host *answerer, error *err) {
    mailbox_thread *t = alloc_zeroed(sizeof *t, err);
    if (!t) return NULL;
    t->answerer = answerer;
    pthread_mutex_init(&t->lock, NULL);
    pthread_cond_init(&t->wake, NULL);
    if (thread_start(&t->thread, watch_mailbox, t, err)) return t;
    release(t);
    return NULL;
}

void mailbox_thread_wake(mailbox_thread *t) {
    pthread_mutex_lock(&t->lock);
    t->is_needed = true;
    pthread_cond_signal(&t->wake);
    pthread_mutex_unlock(&t->lock);
}

void mailbox_thread_destroy(mailbox_thread *t) {
    if (!t) return;
    t->is_stopping = true;
    mailbox_thread_wake(t);
    pthread_join(t->thread, NULL);
    release(t);
}

static bool is_settled(mailbox_thread *t) {
    pthread_mutex_lock(&t->lock); /* a long wait sleeps here */
    bool is_answered = t->has_failed || !mailbox_has_request(t->answerer);
    pthread_mutex_unlock(&t->lock);
    return is_answered;
}

bool mailbox_thread_settle(mailbox_thread *t, error *err) {
    spinner wait = {0};
    while (!is_settled(t)) spinner_turn(&wait);
    t->is_needed = false;
    if (t->has_failed) *err = t->failure;
    return !t->has_failed;
}
