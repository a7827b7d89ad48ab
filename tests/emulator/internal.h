/* What the emulator's files share. Like the back end above it, it serves one host thread at a time. Queued work runs
 * on that thread, within a call that waits for it or asks about it. */
#pragma once

#include "base/base.h"
#include "emulator/threads.h"

namespace emulator {

/* ---- device.cpp */

enum class mailbox_health { SOUND, FLAKY, DEAD };
/* Those of EMULATOR_FAULT that lie in the driver. */
enum class driver_fault { NONE, MAPPING, GRAPHS, LARGE_GRAPHS, EARLY_STARTS };

constexpr uint32_t DEFAULT_SHARED_LIMIT = 48 << 10, MOST_SHARED_BYTES = 99 << 10;

/* From the environment, each time a back end opens. */
struct device_settings {
    uint64_t seed, vram_bytes, held_back_bytes, pin_limit_bytes, clock_khz, watchdog_ms, loss_kernel;
    uint64_t processor_count, most_blocks;
    bool spills, has_driver_costs, is_blocking;
    mailbox_health mailbox;
    driver_fault fault;
    const char *loss_file, *ptx_folder, *report_path, *journal_path;
};

struct device_counts {
    bool is_initialised;
    uint64_t device_bytes, peak_device_bytes, pinned_bytes, late_allocations;
    uint64_t forks;
    uint64_t live_graph_launches; /* since a graph was last destroyed, as the start-up check's are */
    uint64_t graphs, graph_launches, kernel_launches, kernels_run, early_starts, host_waits, link_bytes;
    uint64_t main_uploads, main_downloads, graph_input_bytes;
};

inline device_settings settings;
inline device_counts counts;

/* The next seeded number below `limit`. */
uint32_t choose_below(uint32_t limit);

/* ---- driver.cpp */

/* The limit on pinning counts registered memory, and whatever else is pinned while there is some. */
struct cost {
    uint64_t vram_bytes, pinned_bytes;
};

cost cost_of_allocation(uint64_t bytes);
cost cost_of_pinning(uint64_t bytes, bool is_registered);
cost cost_of_graph(uint64_t kernel_count);
/* These are false when there is no room. */
bool take(cost c);
bool take_vram(uint64_t bytes);
bool load_blas_kernel(bool is_half, int rows, int tokens, int columns);
void unload_blas_kernels();
void give_back(cost c);

/* From then on no queued work runs, and every call that queues, waits or allocates fails. */
void lose_context(cudaError_t cause);
cudaError_t context_status();

/* ---- memory.cpp */

void map_space();
/* The host may touch device memory only while it plays the device. */
void expose_device_memory(bool is_exposed);
/* Aborts unless all of it is in one allocation of device memory. */
void check_device_range(const void *at, size_t bytes, const char *user);

/* The allocation, or the pinned memory as the device sees it, that `at` lies in. All zeros when there is none. */
struct reachable_range {
    const uint8_t *start;
    size_t bytes;
    bool is_pinned, is_read_only;
};

reachable_range find_reachable_range(const void *at);

/* ---- streams.cpp */

using work = std::function<void()>;

/* A kernel that starts early runs before the one ahead of it under EMULATOR_FAULT=early. */
enum class work_kind { TRANSFER, KERNEL, EARLY_KERNEL };

cudaError_t queue_work(cudaStream_t stream, work action, work_kind kind = work_kind::TRANSFER);
void finish_all_streams();
bool has_launched_graph(cudaStream_t stream);
/* For a call that CUDA forbids during a capture, which then fails too. */
bool breaks_capture();

/* ---- launches.cpp */

/* For either mode: counts the launch, and queues it. */
cudaError_t queue_launch(const cudaLaunchConfig_t &config, work run);
/* The first settings.most_blocks of the grid, from either end by a seeded choice. */
void for_each_block(dim3 grid, const std::function<void(dim3)> &run_block);

/* ---- threads.cpp */

void run_on_fibers(const cudaLaunchConfig_t &config, const void *kernel, const work &body);

/* ---- waiting.cpp */

/* Before each kernel. */
void reset_wait();

} // namespace emulator
