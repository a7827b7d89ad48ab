#include "cli/terminal/shell.h"

#include <string.h>
#include <unistd.h>

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

void shell_describe_invocation(buffer *out, char *const *argv) {
    static const char prefix[] = "LLAMA_ARG_";
    for (char **entry = environ; *entry; entry++) {
        size_t name_size = strspn(*entry, NAME_CHARACTERS);
        if (strncmp(*entry, prefix, strlen(prefix)) != 0 || (*entry)[name_size] != '=') continue;
        buffer_append(out, *entry, name_size + 1);
        buffer_append_shell_word(out, *entry + name_size + 1);
        buffer_printf(out, " ");
    }
    for (; *argv; argv++) {
        buffer_append_shell_word(out, *argv);
        if (argv[1]) buffer_printf(out, " ");
    }
}
