#include "emulator/ptx/symbols.h"

#include "emulator/internal.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <span>
#include <sys/mman.h>
#include <unistd.h>

namespace {

/* It stays mapped. */
const char *map_program() {
    int file = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    void *image = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    if (image == MAP_FAILED) emulator::fault("the program cannot read its own symbols");
    close(file);
    return static_cast<const char *>(image);
}

template <typename T> std::span<const T> table_at(const char *start, size_t bytes) {
    return {reinterpret_cast<const T *>(start), bytes / sizeof(T)};
}

} // namespace

std::string ptx::demangled(const std::string &symbol) {
    char *text = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
    std::string name = text ? text : symbol;
    free(text);
    return name;
}

std::string ptx::short_name(const std::string &name) {
    constexpr std::string_view SCOPE = "(anonymous namespace)::";
    size_t scope = name.find(SCOPE), start = scope == std::string::npos ? 0 : scope + SCOPE.size();
    return name.substr(start, name.find('(', start) - start);
}

std::string ptx::name_of_function(const void *function) {
    static const char *image = map_program();
    const auto &header = *reinterpret_cast<const Elf64_Ehdr *>(image);
    Dl_info loaded = {};
    if (header.e_type == ET_DYN) dladdr(function, &loaded);
    uintptr_t address = reinterpret_cast<uintptr_t>(function) - reinterpret_cast<uintptr_t>(loaded.dli_fbase);

    auto sections = table_at<Elf64_Shdr>(image + header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
    for (const Elf64_Shdr &section : sections) {
        if (section.sh_type != SHT_SYMTAB) continue;
        for (const Elf64_Sym &symbol : table_at<Elf64_Sym>(image + section.sh_offset, section.sh_size)) {
            if (symbol.st_value == address && ELF64_ST_TYPE(symbol.st_info) == STT_FUNC)
                return demangled(image + sections[section.sh_link].sh_offset + symbol.st_name);
        }
    }
    return "";
}
