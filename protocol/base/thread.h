#pragma once

#include "base/base.h"

#include <pthread.h>

/* The thread leaves a terminal's signals to the main one, since the line editor's handlers are safe only there. */
bool thread_start(pthread_t *thread, void *(*run)(void *), void *argument, error *err);
