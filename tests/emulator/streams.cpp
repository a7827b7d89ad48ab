/* Streams, events and graphs.
 *
 * Nothing runs until the host waits or asks. Then what it waits for runs, and by a seeded choice the other streams run
 * first, in between, or not at all: whatever order the program has not forbidden. EMULATOR_BLOCKING gives the other
 * extreme, where work has run when the call that queues it returns. */
#include "emulator/internal.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <vector>

using namespace emulator;

namespace {

/* The point at which a stream has done `count` commands. In a graph they count from its start. */
struct mark {
    emulated_stream *stream;
    uint64_t count;
};

/* Work, or else a wait. */
struct command {
    std::shared_ptr<work> action;
    mark awaited;
    work_kind kind = work_kind::TRANSFER;
};

/* What a graph recorded from one stream. The first lane runs on the stream that launches it. */
struct lane {
    emulated_stream *source;
    std::vector<command> commands;
};

} // namespace

struct emulated_stream {
    std::deque<command> commands;
    uint64_t done = 0;
    bool has_launched_graph = false;

    mark end() {
        return {this, done + commands.size()};
    }
};

struct emulated_event {
    mark at;
    bool is_captured;
};

struct emulated_graph {
    std::deque<lane> lanes;
    bool is_invalid = false;
    uint64_t kernel_count = 0;
    cost paid = {};

    lane *lane_of(const emulated_stream *stream) {
        auto found = std::find_if(lanes.begin(), lanes.end(), [=](const lane &l) { return l.source == stream; });
        return found == lanes.end() ? nullptr : &*found;
    }
};

namespace {

/* Under EMULATOR_FAULT=large-graphs, the start-up check's graphs are built, and a model's are not. */
constexpr uint64_t MOST_KERNELS_OF_SMALL_GRAPH = 8;

/* Streams outlive their handles, since a mark may still name one. */
std::deque<emulated_stream> streams;
/* For a graph's other lanes, which are not ordered with the streams that they came from. */
std::vector<emulated_stream *> branches;
std::unique_ptr<emulated_graph> capture;

lane *captured_lane(cudaStream_t stream) {
    return capture ? capture->lane_of(stream) : nullptr;
}

cudaError_t spoil_capture(cudaError_t status) {
    capture->is_invalid = true;
    return status;
}

bool is_reached(mark m) {
    return !m.stream || m.stream->done >= m.count;
}

emulated_stream *choose_ready_stream() {
    emulated_stream *chosen = nullptr;
    uint32_t seen = 0;
    for (emulated_stream &s : streams) {
        if (!s.commands.empty() && is_reached(s.commands.front().awaited) && choose_below(++seen) == 0) chosen = &s;
    }
    return chosen;
}

emulated_stream *blocker_of(emulated_stream *s) {
    while (!is_reached(s->commands.front().awaited)) s = s->commands.front().awaited.stream;
    return s;
}

emulated_stream *choose_other_than(emulated_stream *needed) {
    for (int tries = 0; tries < 8; tries++) {
        emulated_stream *other = choose_ready_stream();
        if (other != needed) return other;
    }
    return needed;
}

void let_early_kernel_overtake(emulated_stream *s) {
    if (s->commands.size() < 2 || s->commands[1].kind != work_kind::EARLY_KERNEL) return;
    if (s->commands[0].kind == work_kind::KERNEL) std::swap(s->commands[0], s->commands[1]);
}

void advance(emulated_stream *goal, uint64_t most_commands) {
    if (goal->commands.empty() || most_commands == 0) return;
    expose_device_memory(true);
    uint32_t eagerness = choose_below(3); /* others run never, half the time, or whenever they can */
    for (; most_commands && !goal->commands.empty(); most_commands--) {
        emulated_stream *s = blocker_of(goal);
        if (choose_below(2) < eagerness) s = choose_other_than(s);
        if (settings.fault == driver_fault::EARLY_STARTS) let_early_kernel_overtake(s);
        if (s->commands.front().action && context_status() == cudaSuccess) (*s->commands.front().action)();
        s->commands.pop_front();
        s->done++;
    }
    expose_device_memory(false);
}

/* A fork is a wait of the branch that work follows. */
uint64_t count_forks(const lane &branch) {
    uint64_t count = 0;
    for (size_t i = 1; i < branch.commands.size(); i++)
        count += !branch.commands[i - 1].action && branch.commands[i].action;
    return count;
}

bool is_joined(const lane &origin, const lane &branch) {
    size_t needed = branch.commands.size();
    while (needed && !branch.commands[needed - 1].action) needed--;
    return std::any_of(origin.commands.begin(), origin.commands.end(), [&](const command &c) {
        return c.awaited.stream == branch.source && c.awaited.count >= needed;
    });
}

void count_input_bytes(lane &origin) {
    auto first = std::find_if(origin.commands.begin(), origin.commands.end(),
                              [](const command &c) { return c.kind != work_kind::TRANSFER; });
    if (first == origin.commands.end()) return;
    first->action = std::make_shared<work>([kernel = first->action] {
        uint64_t before_bytes = counts.link_bytes;
        (*kernel)();
        counts.graph_input_bytes += counts.link_bytes - before_bytes;
    });
}

} // namespace

cudaError_t emulator::queue_work(cudaStream_t stream, work action, work_kind kind) {
    if (cudaError_t loss = context_status()) return loss;
    command c = {std::make_shared<work>(std::move(action)), {}, kind};
    if (lane *l = captured_lane(stream)) {
        capture->kernel_count += kind != work_kind::TRANSFER;
        l->commands.push_back(std::move(c));
    } else {
        stream->commands.push_back(std::move(c));
        if (settings.is_blocking) advance(stream, UINT64_MAX);
    }
    return cudaSuccess;
}

void emulator::finish_all_streams() {
    for (emulated_stream &s : streams) advance(&s, UINT64_MAX);
}

bool emulator::has_launched_graph(cudaStream_t stream) {
    return stream->has_launched_graph;
}

bool emulator::breaks_capture() {
    return capture && spoil_capture(cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = &streams.emplace_back();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) {
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
    const uint64_t amounts[] = {0, 1, (stream->commands.size() + 1) / 2, UINT64_MAX};
    advance(stream, amounts[choose_below(COUNT_OF(amounts))]);
    if (context_status() != cudaSuccess) return context_status();
    return stream->commands.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
    counts.host_waits++;
    advance(stream, UINT64_MAX);
    return context_status();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new emulated_event{};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    lane *l = captured_lane(stream);
    *event = {l ? mark{stream, l->commands.size()} : stream->end(), l != nullptr};
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    lane *l = captured_lane(stream);
    if (!event->is_captured) {
        if (l) return spoil_capture(cudaErrorStreamCaptureIsolation);
        stream->commands.push_back({nullptr, event->at});
        return cudaSuccess;
    }
    if (!capture) return cudaErrorInvalidValue;
    if (!l) l = &capture->lanes.emplace_back(lane{stream, {}});
    l->commands.push_back({nullptr, event->at});
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    if (capture) return cudaErrorIllegalState;
    if (cudaError_t loss = context_status()) return loss;
    capture = std::make_unique<emulated_graph>();
    capture->lanes.push_back({stream, {}});
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = nullptr;
    if (!capture || capture->lanes[0].source != stream) return cudaErrorIllegalState;
    std::unique_ptr<emulated_graph> ended = std::move(capture);
    if (ended->is_invalid || settings.fault == driver_fault::GRAPHS) return cudaErrorStreamCaptureInvalidated;
    for (size_t i = 1; i < ended->lanes.size(); i++) {
        if (!is_joined(ended->lanes[0], ended->lanes[i])) return cudaErrorStreamCaptureUnjoined;
    }
    *graph = ended.release();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    if (settings.fault == driver_fault::LARGE_GRAPHS && graph->kernel_count > MOST_KERNELS_OF_SMALL_GRAPH)
        return cudaErrorNotSupported;
    cost paid = cost_of_graph(graph->kernel_count);
    if (!take(paid)) return cudaErrorMemoryAllocation;
    *executable = new emulated_graph(*graph);
    (*executable)->paid = paid;
    count_input_bytes((*executable)->lanes[0]);
    counts.graphs++;
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) {
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (captured_lane(stream)) return spoil_capture(cudaErrorStreamCaptureUnsupported);
    if (cudaError_t loss = context_status()) return loss;
    const std::deque<lane> &lanes = executable->lanes;
    std::vector<mark> starts = {stream->end()};
    for (size_t i = 1; i < lanes.size(); i++) {
        if (branches.size() < i) branches.push_back(&streams.emplace_back());
        starts.push_back(branches[i - 1]->end());
    }
    for (size_t i = 0; i < lanes.size(); i++) {
        for (command c : lanes[i].commands) {
            size_t from = 0;
            while (!c.action && lanes[from].source != c.awaited.stream) from++;
            if (!c.action) c.awaited = {starts[from].stream, starts[from].count + c.awaited.count};
            starts[i].stream->commands.push_back(std::move(c));
        }
    }
    stream->has_launched_graph = true;
    for (size_t i = 1; i < lanes.size(); i++) counts.forks += count_forks(lanes[i]);
    counts.graph_launches++;
    counts.live_graph_launches++;
    if (settings.is_blocking) advance(stream, UINT64_MAX);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    give_back(executable->paid);
    counts.live_graph_launches = 0;
    return cudaGraphDestroy(executable);
}
