/* The folder of PTX files: finds a launch's kernel in it, decodes that at its first use, and reports its counts. */
#include "emulator/ptx/library.h"

#include "emulator/ptx/machine.h"
#include "emulator/ptx/symbols.h"

#include <deque>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>

using namespace ptx;
using emulator::fault;
using emulator::settings;

namespace {

/* Instructions of a warp that a multiprocessor starts in a clock, for the watchdog. */
constexpr uint64_t ISSUE_RATE = 2;

struct library {
    std::deque<std::string> texts;
    std::deque<parsed_module> modules;
    std::map<std::string, std::pair<const parsed_module *, std::string_view>> entries; /* symbols, by name */
    std::map<const void *, kernel> kernels;

    void add_file(const std::filesystem::path &path) {
        std::ostringstream text;
        text << std::ifstream(path).rdbuf();
        const parsed_module &m = modules.emplace_back(parse_module(texts.emplace_back(text.str())));
        for (const auto &[symbol, body] : m.entries) {
            if (!entries.try_emplace(demangled(std::string(symbol)), &m, symbol).second)
                throw refusal("two files have " + demangled(std::string(symbol)));
        }
    }
};

library *read_library(const char *folder) {
    auto *l = new library;
    try {
        for (const auto &file : std::filesystem::directory_iterator(folder)) {
            if (file.path().extension() == ".ptx") l->add_file(file.path());
        }
    } catch (const std::runtime_error &cause) {
        fault("EMULATOR_PTX: %s", cause.what());
    }
    if (l->modules.empty()) fault("EMULATOR_PTX: %s has no .ptx file", folder);
    return l;
}

/* Never freed, since the report is written after static objects have gone. */
library &the_library() {
    static library *l = read_library(settings.ptx_folder);
    return *l;
}

kernel &find_kernel(const void *host_kernel) {
    library &l = the_library();
    if (auto known = l.kernels.find(host_kernel); known != l.kernels.end()) return known->second;
    std::string name = name_of_function(host_kernel);
    auto entry = l.entries.find(name);
    if (entry == l.entries.end()) fault("EMULATOR_PTX has no kernel \"%s\"; is it of this build?", name.c_str());
    const auto &[home, symbol] = entry->second;
    try {
        kernel &k = l.kernels[host_kernel] = decode_kernel(short_name(name), *home, home->entries.at(symbol));
        k.symbol = symbol;
        return k;
    } catch (const refusal &cause) {
        fault("in the PTX of %s, %s", name.c_str(), cause.what());
    }
}

bool has_same_layout(const entry &e, const emulator::argument_list &arguments) {
    return std::ranges::equal(e.parameters, arguments.ends, {}, [](const variable &v) { return v.offset + v.bytes; });
}

void write_kernel(FILE *file, const kernel &k) {
    std::map<std::string_view, uint64_t> opcodes;
    uint64_t instructions = 0, reached = 0;
    for (size_t at = 0; at < k.code.size(); at++) {
        instructions += k.code[at].runs;
        reached += k.code[at].runs > 0;
        if (k.code[at].runs) opcodes[k.source.statements[at].opcode] += k.code[at].runs;
    }
    fprintf(file, "\n{\"name\": \"%s\"", k.name.c_str());
    auto field = [&](const char *name, uint64_t value) { fprintf(file, ", \"%s\": %" PRIu64, name, value); };
    field("launches", k.launches);
    field("instructions", instructions);
    field("longest_launch", k.longest_launch);
    field("loaded_sectors", k.totals.loaded_sectors);
    field("stored_sectors", k.totals.stored_sectors);
    field("bank_conflicts", k.totals.bank_conflicts);
    field("statements", k.code.size());
    field("statements_reached", reached);
    fputs(", \"opcodes\": {", file);
    for (const char *comma = ""; const auto &[opcode, runs] : opcodes)
        fprintf(file, "%s\"%s\": %" PRIu64, std::exchange(comma, ", "), std::string(opcode).c_str(), runs);
    fputs("}}", file);
}

} // namespace

int ptx::generation() {
    return settings.ptx_folder ? the_library().modules[0].generation : 0;
}

cudaError_t ptx::queue_kernel(const cudaLaunchConfig_t &config, const void *host_kernel,
                              emulator::argument_list arguments) {
    kernel &k = find_kernel(host_kernel);
    if (!has_same_layout(k.source, arguments)) fault("the PTX of %s takes other arguments", k.name.c_str());
    if (config.blockDim.x > k.source.most_threads) return cudaErrorInvalidValue;
    return emulator::queue_launch(config, [&k, config, bytes = std::move(arguments.bytes)] {
        std::optional<launch_record> record;
        if (settings.journal_path) record = start_record(k);
        uint64_t instructions =
            run_kernel(k, config, bytes.data(), settings.report_path != nullptr, record ? &*record : nullptr);
        if (record) write_launch(k, config, *record);
        uint64_t elapsed_ms = instructions / (ISSUE_RATE * settings.processor_count * settings.clock_khz);
        if (settings.watchdog_ms && elapsed_ms > settings.watchdog_ms) emulator::lose_context(cudaErrorLaunchTimeout);
    });
}

void ptx::write_counts(FILE *file) {
    fputc('[', file);
    for (const char *comma = ""; const auto &[host_kernel, k] : the_library().kernels) {
        fputs(std::exchange(comma, ","), file);
        write_kernel(file, k);
    }
    fputc(']', file);
}
