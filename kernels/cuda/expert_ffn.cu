/* A list of jobs, each one expert for 1 to 16 rows: gate and up with their product, then down.
 *
 * blockIdx.y picks the job, and blocks past the count on the device exit. A block owns 32 rows of a matrix, which is
 * one step of the inner activation, so it can quantise what it computed. The sums are those of row_dots.cuh. */
#include "cuda/row_dots.cuh"
#include "cuda/watchdog.h"

namespace {

constexpr uint32_t TEAMS = STEP_ELEMENTS / TEAM_ROWS, THREADS = TEAMS * LANES;
static_assert(MOST_JOB_ROWS * STEP_TEAM <= THREADS, "a team packs each row");

/* The sums of 16 tokens do not fit in the 128 registers that two blocks leave a thread. On sm_61, nor do those of 4. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
template <uint32_t MOST> constexpr uint32_t RESIDENT_BLOCKS = MOST == 1 ? 2 : 1;
#else
template <uint32_t MOST> constexpr uint32_t RESIDENT_BLOCKS = MOST <= TOKEN_GROUP ? 2 : 1;
#endif

struct block_memory {
    team_stage stages[TEAMS];
    float projections[2][MOST_JOB_ROWS][STEP_ELEMENTS]; /* gate and up */
};

DEVICE uint32_t team_row() {
    return threadIdx.x / LANES * TEAM_ROWS;
}

template <uint32_t MOST>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<MOST>)
    project_up(uint32_t *halt, expert_ffn_args a, expert_layout layout, uint32_t first_job) {
    bool halted = is_halted(halt);
    if (halted | (first_job + blockIdx.y >= *a.job_count)) return;
    auto &memory = shared_memory<block_memory>();
    expert_job job = a.jobs[blockIdx.y];
    token_set<MOST> tokens(a.in, job.row_count, [&](uint32_t t) { return a.row_tokens[job.first_row + t]; });

    uint32_t first_row = blockIdx.x * STEP_ELEMENTS;
#pragma unroll 1
    for (uint32_t part = EXPERT_GATE; part <= EXPERT_UP; part++) {
        /* Indexing an argument by a variable would copy it to local memory. */
        bool is_up = part == EXPERT_UP;
        matrix m = {.data = job.weights + (is_up ? layout.offsets[EXPERT_UP] : layout.offsets[EXPERT_GATE]),
                    .format = is_up ? layout.formats[EXPERT_UP] : layout.formats[EXPERT_GATE],
                    .columns = layout.width,
                    .rows = layout.ffn_width};
        team_dots dots = row_dots(m, first_row + team_row(), tokens, memory.stages[threadIdx.x / LANES]);
        float2 pair = {dots.values[0], dots.values[1]};
        if (dots.is_owned) store(&memory.projections[part][dots.token][team_row()], pair);
        sync_warp();
    }
    sync_block();

    uint32_t t = threadIdx.x / STEP_TEAM, column = threadIdx.x % STEP_TEAM * QUAD;
    if (t >= job.row_count) return;
    float4 gate = load<float4>(&memory.projections[EXPERT_GATE][t][column]);
    float4 up = load<float4>(&memory.projections[EXPERT_UP][t][column]);
    const auto &offsets = layout.vector_offsets;
    gate = finish_expert_sums(gate, job.weights, offsets[GATE_SCALE], offsets[GATE_BIAS], first_row + column);
    up = finish_expert_sums(up, job.weights, offsets[UP_SCALE], offsets[UP_BIAS], first_row + column);
    store_activation(a.inner, job.first_row + t, first_row + column, quad_gated(a.act, gate, up));
}

template <uint32_t MOST>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<MOST>)
    project_down(uint32_t *halt, expert_ffn_args a, expert_layout layout, uint32_t first_job) {
    bool halted = is_halted(halt);
    if (halted | (first_job + blockIdx.y >= *a.job_count)) return;
    expert_job job = a.jobs[blockIdx.y];
    token_set<MOST> tokens(a.inner, job.row_count, [&](uint32_t t) { return job.first_row + t; });

    matrix m = {.data = job.weights + layout.offsets[EXPERT_DOWN],
                .format = layout.formats[EXPERT_DOWN],
                .columns = layout.ffn_width,
                .rows = layout.width};
    uint32_t row = blockIdx.x * STEP_ELEMENTS + team_row();
    team_dots dots = row_dots(m, row, tokens, shared_memory<team_stage[TEAMS]>()[threadIdx.x / LANES]);
    if (!dots.is_owned) return;
    float2 y = {dots.values[0], dots.values[1]};
    uint64_t offset = layout.vector_offsets[DOWN_BIAS];
    if (offset) {
        float2 bias = load<float2>(reinterpret_cast<const float *>(job.weights + offset) + row);
        y = {y.x + bias.x, y.y + bias.y};
    }
    store(a.rows + static_cast<size_t>(job.first_row + dots.token) * m.rows + row, y);
}

} // namespace

void cuda_expert_ffn(const op_batch *batch, const expert_ffn_args *a) {
    if (a->most_jobs == 0) return;
    const expert_layout &layout = *a->layout;
    uint32_t up_blocks = layout.ffn_width / STEP_ELEMENTS, down_blocks = layout.width / STEP_ELEMENTS;
    bool is_fast = takes_fast_path(batch, FAST_EXPERTS);
    if (!is_fast || !cuda_project_on_tensor_cores(batch, a, false)) {
        for_each_launch_of_jobs(
            batch, *a, up_blocks, 2, PLAIN_RATE, [&](const expert_ffn_args &part, uint32_t first_job) {
                launch(batch, "expert_ffn", KERNEL_FOR_TOKENS(project_up, a->most_rows),
                       {{up_blocks, part.most_jobs}, THREADS, sizeof(block_memory)}, part, layout, first_job);
            });
    }
    if (!is_fast || !cuda_project_on_tensor_cores(batch, a, true)) {
        for_each_launch_of_jobs(
            batch, *a, down_blocks, 1, PLAIN_RATE, [&](const expert_ffn_args &part, uint32_t first_job) {
                launch(batch, "expert_ffn", KERNEL_FOR_TOKENS(project_down, a->most_rows),
                       {{down_blocks, part.most_jobs}, THREADS, sizeof(team_stage[TEAMS])}, part, layout, first_job);
            });
    }
}
