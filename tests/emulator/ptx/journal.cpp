/* EMULATOR_JOURNAL: a line of JSON for each launch, in the order that they ran. */
#include "emulator/ptx/library.h"
#include "emulator/ptx/machine.h"

#include <bit>

using namespace ptx;

namespace {

constexpr uint32_t WIDEST_LOAD_BYTES = 16;

/* The process's exit closes it. */
FILE *journal() {
    static FILE *file = fopen(emulator::settings.journal_path, "w");
    if (!file) emulator::fault("EMULATOR_JOURNAL cannot be written");
    return file;
}

void write_opcodes(FILE *file, const kernel &k, const launch_record &record) {
    std::map<std::string_view, uint64_t> opcodes;
    for (size_t at = 0; at < k.code.size(); at++) {
        uint64_t runs = k.code[at].runs - record.earlier_runs[at];
        if (runs) opcodes[k.source.statements[at].opcode] += runs;
    }
    for (const char *comma = ""; const auto &[opcode, runs] : opcodes)
        fprintf(file, "%s\"%s\": %" PRIu64, std::exchange(comma, ", "), std::string(opcode).c_str(), runs);
}

void write_memory(FILE *file, const launch_record &record) {
    for (const char *comma = ""; const auto &[start, bytes] : record.memory) {
        fprintf(file, "%s\"%" PRIuPTR "\": [%" PRIu64 ", %" PRIu64 ", %" PRIu64 "]", std::exchange(comma, ", "),
                reinterpret_cast<uintptr_t>(start), bytes.loaded, bytes.stored, bytes.narrow);
    }
}

} // namespace

launch_record ptx::start_record(const kernel &k) {
    launch_record record = {};
    for (const instruction &i : k.code) record.earlier_runs.push_back(i.runs);
    return record;
}

void ptx::record_access(launch_record &record, uint8_t *const *places, uint32_t active, uint32_t bytes, bool is_store) {
    moved_bytes &moved = record.memory[emulator::find_reachable_range(places[std::countr_zero(active)]).start];
    uint64_t warp_bytes = uint64_t{bytes} * std::popcount(active);
    (is_store ? moved.stored : moved.loaded) += warp_bytes;
    if (!is_store && bytes < WIDEST_LOAD_BYTES) moved.narrow += warp_bytes;
}

void ptx::write_launch(const kernel &k, const cudaLaunchConfig_t &config, const launch_record &record) {
    FILE *file = journal();
    fprintf(file, "{\"name\": \"%s\", \"symbol\": \"%s\"", k.name.c_str(), std::string(k.symbol).c_str());
    auto field = [&](const char *name, uint64_t value) { fprintf(file, ", \"%s\": %" PRIu64, name, value); };
    field("blocks", uint64_t{config.gridDim.x} * config.gridDim.y * config.gridDim.z);
    field("threads", config.blockDim.x);
    field("shared_bytes", config.dynamicSmemBytes);
    field("trips", record.most_trips);
    fputs(", \"opcodes\": {", file);
    write_opcodes(file, k, record);
    fputs("}, \"memory\": {", file);
    write_memory(file, record);
    fputs("}}\n", file);
}

void ptx::write_blas_call() {
    fputs("{\"name\": \"cuBLAS\"}\n", journal());
}
