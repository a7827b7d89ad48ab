#include "cli/terminal/editor.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

enum { HISTORY_MESSAGES = 1000 };

/* With these a terminal marks pasted text, whose line ends then send nothing. */
#define MARK_PASTES "\033[?2004h"
#define LEAVE_PASTES "\033[?2004l"
#define PASTE_END L"\033[201~"

struct editor {
    EditLine *line;
    History *history;
    FILE *screen;
    bool marks_pastes, is_cancelled;
};

static const char *prompt_text(EditLine *line) {
    (void)line;
    return "> ";
}

static unsigned char take_paste(EditLine *line, int key) {
    (void)key;
    size_t matched = 0;
    for (wchar_t c, last = 0; PASTE_END[matched] && el_wgetc(line, &c) == 1; last = c) {
        matched = c == PASTE_END[matched] ? matched + 1 : c == PASTE_END[0];
        /* The terminal's driver may swap CR and LF, so either ends a line and a pair of them ends one. */
        bool is_line_end = c == '\r' || c == '\n', is_second = (last == '\r' || last == '\n') && c != last;
        if (is_line_end && is_second) c = 0;
        if (!matched && c) el_winsertstr(line, (wchar_t[]){is_line_end ? '\n' : c, 0});
    }
    return CC_REFRESH;
}

static unsigned char break_line(EditLine *line, int key) {
    (void)key;
    el_insertstr(line, "\n");
    return CC_REFRESH;
}

static unsigned char cancel_message(EditLine *line, int key) {
    (void)key;
    editor *e;
    el_get(line, EL_CLIENTDATA, &e);
    e->is_cancelled = true;
    el_push(line, "\n");
    return CC_NORM;
}

static void bind_keys(EditLine *line) {
    static const char *const keys[][2] = {
        {"\\e[200~", "take-paste"},   {"\\e\\r", "break-line"},     {"\\e\\n", "break-line"},
        {"^C", "cancel-message"},     {"^R", "em-inc-search-prev"}, {"^W", "ed-delete-prev-word"},
        {"\\e[1;5C", "em-next-word"}, {"\\e[1;5D", "ed-prev-word"}, {"\\e[3~", "ed-delete-next-char"},
        {"\\e[1~", "ed-move-to-beg"}, {"\\e[4~", "ed-move-to-end"}};
    el_set(line, EL_EDITOR, "emacs");
    el_wset(line, EL_ADDFN, L"take-paste", L"Insert pasted text", take_paste);
    el_wset(line, EL_ADDFN, L"break-line", L"Start another line", break_line);
    el_wset(line, EL_ADDFN, L"cancel-message", L"Drop the message", cancel_message);
    /* While editing, Ctrl-C is a key: a signal could come between two reads, and be missed. The first
     * word clears it now, and the second whenever libedit reads the terminal's settings again. */
    el_set(line, EL_SETTY, "-d", "intr=", "-intr", NULL);
    for (size_t i = 0; i < COUNT_OF(keys); i++) el_set(line, EL_BIND, keys[i][0], keys[i][1], NULL);
}

editor *editor_open(error *err) {
    editor *e = alloc_zeroed(sizeof *e, err);
    if (!e) return NULL;
    /* Not the user's locale: answers are UTF-8 in any case, and a container often has none. */
    setlocale(LC_CTYPE, "C.UTF-8");
    e->screen = isatty(STDOUT_FILENO) ? stdout : stderr;
    e->history = history_init();
    e->line = el_init("expert", stdin, e->screen, stderr);
    if (!e->history || !e->line) {
        error_set(err, "out of memory for the line editor");
        editor_close(e);
        return NULL;
    }
    history(e->history, &(HistEvent){0}, H_SETSIZE, HISTORY_MESSAGES);
    history(e->history, &(HistEvent){0}, H_SETUNIQUE, 1);
    el_set(e->line, EL_HIST, history, e->history);
    el_set(e->line, EL_CLIENTDATA, e);
    el_set(e->line, EL_PROMPT, prompt_text);
    el_set(e->line, EL_SIGNAL, 1);
    bind_keys(e->line);
    const char *terminal;
    el_get(e->line, EL_TERMINAL, &terminal);
    e->marks_pastes = isatty(fileno(e->screen)) && strcmp(terminal, "dumb") != 0;
    return e;
}

void editor_close(editor *e) {
    if (!e) return;
    if (e->line) el_end(e->line);
    if (e->history) history_end(e->history);
    free(e);
}

/* The terminal is raw before the prompt shows, so that what is typed on seeing it is taken as keys. */
static const char *read_line(editor *e) {
    int count;
    e->is_cancelled = false;
    el_set(e->line, EL_PREP_TERM, 1);
    if (e->marks_pastes) fputs(MARK_PASTES, e->screen);
    const char *text = el_gets(e->line, &count);
    if (e->marks_pastes) fputs(LEAVE_PASTES, e->screen);
    if (!text) fputc('\n', e->screen);
    fflush(e->screen);
    return text;
}

bool editor_read(editor *e, buffer *message) {
    const char *text = read_line(e);
    while (text && e->is_cancelled) {
        if (*text == '\n') log_line("Ctrl-D or /exit leaves.");
        text = read_line(e);
    }
    if (!text) return false;
    size_t size = strlen(text);
    buffer_append(message, text, size - (size && text[size - 1] == '\n'));
    if (message->size) history(e->history, &(HistEvent){0}, H_ENTER, message->data);
    return true;
}
