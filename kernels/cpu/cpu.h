/* The op table in vector instructions, chosen at run time, on a pool of threads. Products and experts have the same
 * bits as ref/ in prefill too, and no result depends on the thread count. One thread at a time uses a context. */
#pragma once

#include "ops/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { CPU_SCALAR, CPU_AVX2, CPU_AVX512 } cpu_level;
typedef struct cpu_context cpu_context;

cpu_level cpu_best_level(void);
const char *cpu_level_name(cpu_level level);

cpu_context *cpu_context_create(cpu_level level, uint32_t thread_count, error *err);
void cpu_context_destroy(cpu_context *c);

/* For batches whose context is `c`. They need no scratch. At CPU_SCALAR this is the reference, on one thread. */
const ops *cpu_context_ops(const cpu_context *c);

/* Fills in the packed form of floats that no op produced. */
void cpu_pack(const op_batch *batch, activation a);

#ifdef __cplusplus
}
#endif
