#include "emulator/ptx/syntax.h"

#include <algorithm>
#include <charconv>

using namespace ptx;
using std::string_view;

namespace {

constexpr uint64_t MOST_VARIABLE_BYTES = 1 << 20;

bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

bool is_in_word(char c) {
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
           string_view("_$%.-").find(c) != string_view::npos;
}

[[noreturn]] void refuse(const char *what, string_view found) {
    throw refusal(std::string(what) + " at \"" + std::string(found.substr(0, 60)) + "\"");
}

/* Decimal, or after 0x, 0f and 0d the bits in hexadecimal. */
uint64_t number_of(string_view word) {
    string_view digits = word;
    bool is_negative = digits.starts_with('-');
    digits.remove_prefix(is_negative);
    bool is_hex = digits.starts_with("0x") || digits.starts_with("0f") || digits.starts_with("0d");
    digits.remove_prefix(is_hex ? 2 : 0);
    digits.remove_suffix(digits.ends_with('U'));
    uint64_t value = 0;
    auto [end, status] = std::from_chars(digits.begin(), digits.end(), value, is_hex ? 16 : 10);
    if (status != std::errc() || end != digits.end()) refuse("a number is expected", word);
    return is_negative ? -value : value;
}

/* A token is a word, or any other single character. */
struct scanner {
    string_view rest;

    void skip_past(string_view end) {
        size_t at = rest.find(end);
        rest.remove_prefix(at == string_view::npos ? rest.size() : at + end.size());
    }

    string_view peek() {
        for (;; skip_past("\n")) {
            rest.remove_prefix(std::min(rest.find_first_not_of(" \t\r\n"), rest.size()));
            if (!rest.starts_with("//")) break;
        }
        size_t length = std::find_if_not(rest.begin(), rest.end(), is_in_word) - rest.begin();
        return rest.substr(0, std::max<size_t>(length, 1));
    }

    string_view next() {
        string_view token = peek();
        if (token.empty()) throw refusal("the text ends too soon");
        rest.remove_prefix(token.size());
        return token;
    }

    bool accept(string_view token) {
        if (peek() != token) return false;
        next();
        return true;
    }

    void expect(string_view token) {
        if (!accept(token)) refuse(("\"" + std::string(token) + "\" is expected").c_str(), rest);
    }

    uint32_t size() {
        uint64_t value = number_of(next());
        if (value > MOST_VARIABLE_BYTES) refuse("a size is too large", rest);
        return static_cast<uint32_t>(value);
    }
};

uint32_t bytes_of_type(string_view type) {
    if (type == ".pred") return 1;
    uint64_t bits = type.size() > 2 && type[0] == '.' ? number_of(type.substr(2)) : 0;
    if (bits != 8 && bits != 16 && bits != 32 && bits != 64) refuse("a type is expected", type);
    return static_cast<uint32_t>(bits / 8);
}

/* `[.align N] TYPE [.ptr .align N] NAME [[N]]`, placed after `*end`. An array with no length has no bytes. */
variable parse_variable(scanner &s, uint32_t *end) {
    uint32_t alignment = s.accept(".align") ? s.size() : 1, bytes = bytes_of_type(s.next());
    alignment = std::max(alignment, bytes);
    if (s.accept(".ptr") && s.accept(".align")) s.size();
    string_view name = s.next();
    if (s.accept("[")) {
        bytes *= s.peek() == "]" ? 0 : s.size();
        s.expect("]");
    }
    uint32_t offset = (*end + alignment - 1) / alignment * alignment;
    *end = offset + bytes;
    if (*end > MOST_VARIABLE_BYTES) refuse("the variables are too large", name);
    return {name, offset, bytes};
}

/* Bytes that the list leaves out are zeros. */
void parse_table(scanner &s, parsed_module &m) {
    uint32_t end = 0;
    bool is_bytes = s.rest.substr(0, s.rest.find('[')).find(" .b8 ") != string_view::npos;
    variable v = parse_variable(s, &end);
    std::vector<uint8_t> &bytes = m.tables[v.name];
    if (!is_bytes) refuse("a table is not of bytes", v.name);
    s.expect("=");
    s.expect("{");
    do bytes.push_back(static_cast<uint8_t>(number_of(s.next())));
    while (s.accept(","));
    s.expect("}");
    s.expect(";");
    if (bytes.size() > v.bytes) refuse("a table has too many values", v.name);
    bytes.resize(v.bytes);
}

struct entry_parser {
    /* `%r<9>` declares a family, whose members get their index when they are first used. */
    struct scope {
        std::map<string_view, uint32_t> indices;
        std::map<string_view, bool> family_is_wide;
    };

    scanner s;
    entry e = {};
    std::vector<scope> scopes;

    uint32_t add_register(scope &where, string_view name, bool is_wide) {
        e.register_is_wide.push_back(is_wide);
        return where.indices[name] = static_cast<uint32_t>(e.register_is_wide.size() - 1);
    }

    void parse_registers() {
        bool is_wide = bytes_of_type(s.next()) == 8;
        do {
            string_view name = s.next();
            if (!s.accept("<")) {
                add_register(scopes.back(), name, is_wide);
                continue;
            }
            s.size();
            s.expect(">");
            scopes.back().family_is_wide[name] = is_wide;
        } while (s.accept(","));
        s.expect(";");
    }

    term parse_term() {
        string_view word = s.next();
        if (!is_in_word(word[0])) refuse("an operand is expected", word);
        if (is_digit(word[0]) || word[0] == '-') return {term::NUMBER, number_of(word), word};
        string_view family = word.substr(0, word.find_last_not_of("0123456789") + 1);
        for (auto at = scopes.rbegin(); at != scopes.rend(); ++at) {
            if (auto known = at->indices.find(word); known != at->indices.end())
                return {term::REGISTER, known->second, word};
            if (auto known = at->family_is_wide.find(family); known != at->family_is_wide.end())
                return {term::REGISTER, add_register(*at, word, known->second), word};
        }
        return {term::NAME, 0, word};
    }

    operand parse_operand() {
        operand o = {};
        o.is_address = s.accept("[");
        bool is_list = !o.is_address && s.accept("{");
        do o.terms.push_back(parse_term());
        while (!o.is_address && s.accept(is_list ? "," : "|"));
        if (o.is_address && s.accept("+")) o.offset = static_cast<int64_t>(number_of(s.next()));
        if (o.is_address || is_list) s.expect(is_list ? "}" : "]");
        return o;
    }

    void parse_statement() {
        statement t = {};
        const char *start = s.peek().data();
        t.is_guarded = s.accept("@");
        t.negates_guard = t.is_guarded && s.accept("!");
        if (t.is_guarded) t.guard = parse_term();
        t.opcode = s.next();
        if (s.accept(":")) {
            e.labels[t.opcode] = static_cast<uint32_t>(e.statements.size());
            return;
        }
        if (s.peek() != ";") {
            do t.operands.push_back(parse_operand());
            while (s.accept(","));
        }
        t.text = {start, s.rest.data()};
        s.expect(";");
        e.statements.push_back(std::move(t));
    }

    void parse_heading() {
        s.expect("(");
        while (s.accept(".param")) {
            e.parameters.push_back(parse_variable(s, &e.parameter_bytes));
            s.accept(",");
        }
        s.expect(")");
        e.most_threads = s.accept(".maxntid") ? s.size() : UINT32_MAX;
        while (s.accept(",")) s.expect("1");
        if (s.accept(".minnctapersm")) s.size();
    }

    void parse_body() {
        s.expect("{");
        for (scopes.emplace_back(); !scopes.empty();) {
            if (s.accept("{")) {
                scopes.emplace_back();
            } else if (s.accept("}")) {
                scopes.pop_back();
            } else if (s.accept(".reg")) {
                parse_registers();
            } else if (s.accept(".local")) {
                e.locals.push_back(parse_variable(s, &e.local_bytes));
                s.expect(";");
            } else if (s.accept(".pragma")) {
                s.skip_past(";");
            } else {
                parse_statement();
            }
        }
    }
};

} // namespace

parsed_module ptx::parse_module(string_view text) {
    parsed_module m = {};
    for (scanner s = {text}; !s.peek().empty();) {
        string_view directive = s.next();
        if (directive == ".version" || directive == ".address_size") {
            s.next();
        } else if (directive == ".target") {
            string_view target = s.next();
            if (!target.starts_with("sm_")) refuse("a card is expected", target);
            m.generation = static_cast<int>(number_of(target.substr(3)));
        } else if (directive == ".global") {
            parse_table(s, m);
        } else if (directive == ".extern" && s.accept(".shared")) {
            uint32_t end = 0;
            m.shared_name = parse_variable(s, &end).name;
            s.expect(";");
        } else if (directive == ".entry") {
            /* Only an entry's last brace stands alone at the start of a line. */
            string_view name = s.next(), from = s.rest;
            s.skip_past("\n}\n");
            m.entries[name] = from.substr(0, from.size() - s.rest.size());
        } else if (directive != ".visible") {
            refuse("the directive is unknown", directive);
        }
    }
    return m;
}

entry ptx::parse_entry(string_view text) {
    entry_parser parser = {{text}};
    parser.parse_heading();
    parser.parse_body();
    return std::move(parser.e);
}
