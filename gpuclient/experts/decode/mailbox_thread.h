/* A thread that answers the mailbox while a graph runs. It spins while steps follow each other, and sleeps when they
 * stop. Private to this module. */
#pragma once

#include "experts/decode/mailbox.h"

typedef struct mailbox_thread mailbox_thread;

mailbox_thread *mailbox_thread_create(mailbox_host *answerer, error *err);
void mailbox_thread_destroy(mailbox_thread *t);
void mailbox_thread_wake(mailbox_thread *t);
/* Waits until any request is answered, and fails once an answer has failed. Until the next mailbox_thread_wake, the
 * caller may use the answerer and its source. */
bool mailbox_thread_settle(mailbox_thread *t, error *err);
