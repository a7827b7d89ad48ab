#include "cli/terminal/piped.h"

#include "cli/flags/prompt.h"
#include "cli/terminal/output.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define PIPE_ADVICE "to wait for it however long it takes, pipe the whole prompt, with no -p or -f"

enum { IDLE_INPUT_MS = 5000 };

static bool has_left_input_out; /* there is one standard input, so one such state */

static bool input_is_ready(int timeout_ms) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    int count;
    do count = poll(&input, 1, timeout_ms);
    while (count < 0 && errno == EINTR);
    return count > 0;
}

/* Whether standard input is a pipe or a file, other than the file at `path`. If it was closed, its number belongs to a
 * file that this program opened, which shows in the close-on-exec flag. */
static bool has_piped_input(const char *path) {
    struct stat input, named;
    if (fcntl(STDIN_FILENO, F_GETFD) != 0 || fstat(STDIN_FILENO, &input)) return false;
    if (path && stat(path, &named) == 0 && named.st_dev == input.st_dev && named.st_ino == input.st_ino) return false;
    return S_ISFIFO(input.st_mode) || S_ISSOCK(input.st_mode) || S_ISREG(input.st_mode);
}

/* Whether the pipe is some program's standard output, as in a shell's pipeline. A parent that merely left it open holds
 * it under another number. Both ends of a pipe have one name in /proc. */
static bool has_producer(void) {
    char own[PATH_MAX], other[PATH_MAX];
    ssize_t size = readlink("/proc/self/fd/0", own, sizeof own);
    struct stat input;
    if (size <= 0 || fstat(STDIN_FILENO, &input) || !S_ISFIFO(input.st_mode)) return false;

    glob_t outputs = {0};
    glob("/proc/[0-9]*/fd/1", GLOB_NOSORT, NULL, &outputs);
    bool is_found = false;
    for (size_t i = 0; i < outputs.gl_pathc && !is_found; i++)
        is_found = readlink(outputs.gl_pathv[i], other, sizeof other) == size && memcmp(own, other, (size_t)size) == 0;
    globfree(&outputs);
    return is_found;
}

/* A pipe that has a producer, or has sent something, is no idle one, so this waits for its end however long that takes.
 */
static bool read_unless_idle(buffer *text, error *err) {
    char chunk[16384];
    bool has_warned = false;
    for (;;) {
        if (!input_is_ready(IDLE_INPUT_MS)) {
            has_left_input_out = !text->size && !has_producer() && !input_is_ready(0);
            if (has_left_input_out) return true;
            if (!has_warned) log_line("notice: waiting for the end of standard input, which follows the prompt");
            has_warned = true;
            continue;
        }
        ssize_t size = read(STDIN_FILENO, chunk, sizeof chunk);
        if (size < 0 && errno != EINTR && errno != EAGAIN) return error_from_errno(err, "standard input");
        buffer_append(text, chunk, (size_t)MAX(size, 0));
        if (text->failed) return error_set(err, "out of memory reading standard input");
        if (text->size > MOST_INPUT_BYTES)
            return error_set(err, "standard input is longer than %s", size_format(MOST_INPUT_BYTES).text);
        if (!size) return tidy_saved_text(text, NULL, err);
    }
}

bool piped_append(buffer *text, const char *prompt_path, error *err) {
    if (!has_piped_input(prompt_path)) return true;
    buffer piped = {0};
    bool ok = read_unless_idle(&piped, err);
    if (has_left_input_out) {
        log_line("notice: standard input sent nothing in %d s, and is left out of the prompt. Add < /dev/null to skip "
                 "this wait; " PIPE_ADVICE,
                 IDLE_INPUT_MS / 1000);
    }
    if (ok && piped.size && text->size) buffer_printf(text, "\n\n");
    if (ok && piped.size) buffer_append(text, piped.data, piped.size);
    buffer_free(&piped);
    return ok;
}

bool piped_check_late_text(error *err) {
    int waiting_bytes = 0;
    if (!has_left_input_out || ioctl(STDIN_FILENO, FIONREAD, &waiting_bytes) || !waiting_bytes) return true;
    return error_set(err, "the answer was made without standard input, which came too late; " PIPE_ADVICE);
}
