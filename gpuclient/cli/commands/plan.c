#include "cli/reports/plan.h"

static bool has_server_flag(const setting *options) {
    for (option which = OPT_SERVE; which <= OPT_VERBOSE; which++) {
        if (options[which].source) return true;
    }
    return false;
}

static bool execute(const invocation *call, error *err) {
    engine_config config = (has_server_flag(call->options) ? server_engine_config_of : engine_config_of)(call->options);
    config.only_plans = true;
    session s;
    bool ok =
        session_open(&s, call, config, err) &&
        (call->options[OPT_JSON].integer ? json_print(plan_json(&s), stdout, err) : plan_print(&s, stdout, err)) &&
        engine_check_fit(s.engine, err);
    session_close(&s);
    return ok;
}

const command plan_command = {
    "plan", "-m FILE [--vram SIZE] [flags]", "Prints the memory plan, and loads nothing", FOR_PLAN, NULL, execute};
