/* Names that a kernel has alike in this program, as host code, and in nvcc's PTX. */
#pragma once

#include <string>

namespace ptx {

/* As "void (anonymous namespace)::multiply<1u>(unsigned int*, ...)". */
std::string demangled(const std::string &symbol);
/* Of that, "multiply<1u>". */
std::string short_name(const std::string &name);
/* From the program's own table of symbols, since a kernel is local to its file. Empty when it has none. */
std::string name_of_function(const void *function);

} // namespace ptx
