/* PTX as text, in the forms that nvcc writes. Nothing here knows what an instruction means. */
#pragma once

#include <map>
#include <stdexcept>
#include <stdint.h>
#include <string>
#include <string_view>
#include <vector>

namespace ptx {

/* For text that is not understood. */
struct refusal : std::runtime_error {
    using runtime_error::runtime_error;
};

struct term {
    enum { REGISTER, NUMBER, NAME } kind;
    uint64_t value;        /* a register's index in its entry, or a number's bits */
    std::string_view name; /* of a label, a variable or a special register */
};

/* One term, `{a, b}`, `a|b` or `[a+offset]`. */
struct operand {
    std::vector<term> terms;
    bool is_address;
    int64_t offset;
};

struct statement {
    std::string_view text, opcode;
    std::vector<operand> operands;
    bool is_guarded, negates_guard;
    term guard;
};

/* A parameter, or an array in local memory. */
struct variable {
    std::string_view name;
    uint32_t offset, bytes;
};

struct entry {
    std::vector<variable> parameters, locals;
    uint32_t parameter_bytes, local_bytes, most_threads;
    std::vector<bool> register_is_wide; /* 64 bits */
    std::vector<statement> statements;
    std::map<std::string_view, uint32_t> labels;
};

struct parsed_module {
    int generation;
    std::string_view shared_name;
    std::map<std::string_view, std::vector<uint8_t>> tables; /* in global memory */
    std::map<std::string_view, std::string_view> entries;    /* the text that follows each name */
};

/* Both borrow the text. */
parsed_module parse_module(std::string_view text);
entry parse_entry(std::string_view text);

} // namespace ptx
