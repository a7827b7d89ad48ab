#pragma once

#include "base/base.h"

#include <pthread.h>

/* Starts a thread with the terminal's signals blocked: the line editor's handlers are safe only on the main thread. */
bool thread_start(pthread_t *thread, void *(*run)(void *), void *argument, error *err);
