#include "cli/flags/hub.h"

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

char *hub_flags_resolve(uint32_t command_bit, setting *options, error *err) {
    const setting *named = &options[OPT_HUB_MODEL];
    /* No daemon can be holding a file that is not here yet. */
    bool is_offline = options[OPT_OFFLINE].integer || command_bit == FOR_STATUS;
    hub_request request = {.file = options[OPT_HUB_FILE].text, .is_offline = is_offline};
    char *path = hub_parse_name(named->text, &request.name, err) ? hub_fetch(&request, err) : NULL;
    options[OPT_MODEL].text = path;
    options[OPT_MODEL].name = named->name;
    options[OPT_MODEL].source = named->source;
    return path;
}
