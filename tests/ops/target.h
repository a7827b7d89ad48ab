/* What each program made by add_ops_test supplies. */
#pragma once

#include "backend/check/check.h"
#include "support/check.h"

extern const bool tests_a_card;

/* Opens the back end under test, or calls test_skip. A GPU ignores `thread_count`, and is opened once. */
backend *open_tested_backend(uint32_t thread_count);
