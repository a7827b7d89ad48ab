#include "cli/flags/hub.h"

#include "cli/flags/planned.h"
#include "cli/hub/hub.h"

void hub_flags_check(const setting *options, buffer *complaints) {
    const setting *named = &options[OPT_HUB_MODEL], *file = &options[OPT_HUB_FILE], *local = &options[OPT_MODEL];
    error err;
    if (wants_hub(options) && !hub_parse_name(named->text, &(hub_name){0}, &err)) {
        flags_complain(complaints, named->name, "%s", err.message);
    }
    if (named->source && named->source == local->source) {
        flags_complain(complaints, named->name, "%s names a model too; drop one of the two", local->name);
    } else if (!wants_hub(options) && file->source && file->source >= local->source) {
        flags_complain(complaints, file->name, "needs -hf, which names the repository");
    }
}

/* A daemon that the user started would lack an attached head, and so count as holding another model. */
static bool wants_head(uint32_t command_bit, const setting *options) {
    const setting *most = &options[OPT_DRAFTS];
    plan_settings settings = plan_settings_of(options);
    if (!(command_bit & (FOR_LOADING | FOR_STATUS)) || options[OPT_HEAD_FILE].source) return false;
    if (!plan_may_use_head(&settings) || (most->source && !most->integer)) return false;
    gguf *file = gguf_open(options[OPT_MODEL].text, &(error){0});
    catalog *c = file ? catalog_create(file, &(error){0}) : NULL;
    head_file_use use = c ? model_head_file_use(c) : HEAD_FILE_USELESS;
    catalog_destroy(c);
    gguf_close(file);
    return use == HEAD_FILE_SEPARATE || (use == HEAD_FILE_ATTACHED && !options[OPT_EXPERTS].source);
}

bool hub_flags_resolve(uint32_t command_bit, setting *options, fetched_paths *out, error *err) {
    const setting *named = &options[OPT_HUB_MODEL];
    /* No daemon can be holding a file that is not here yet. */
    bool is_offline = options[OPT_OFFLINE].integer || command_bit == FOR_STATUS;
    hub_request request = {.file = options[OPT_HUB_FILE].text, .is_offline = is_offline};
    out->model = hub_parse_name(named->text, &request.name, err) ? hub_fetch(&request, err) : NULL;
    if (!out->model) return false;
    options[OPT_MODEL].text = out->model;
    options[OPT_MODEL].name = named->name;
    options[OPT_MODEL].source = named->source;
    if (!wants_head(command_bit, options)) return true;

    options[OPT_HEAD_FILE].text = out->head = hub_fetch_head(&request, err);
    if (!out->head && *err->message && command_bit != FOR_STATUS) {
        log_line("notice: the draft head is left out: %s", err->message);
    }
    return true;
}
