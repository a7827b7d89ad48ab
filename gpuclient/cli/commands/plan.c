#include "cli/reports/plan.h"

static bool has_server_flag(const setting *options) {
    for (option which = OPT_SERVE; which <= OPT_VERBOSE; which++) {
        if (options[which].source) return true;
    }
    return false;
}

static bool print(const session *s, error *err) {
    if (s->call->options[OPT_JSON].integer) return json_print(plan_json(s), stdout, err);
    return plan_print(s, stdout, err);
}

static bool execute(const invocation *call, error *err) {
    const setting *options = call->options;
    served_model_config config = {
        .engine = has_server_flag(options) ? server_engine_config_of(options) : engine_config_of(options),
    };
    config.engine.only_plans = true;
    session s;
    bool ok = session_open(&s, call, &config, err) && print(&s, err) && engine_check_fit(s.model->engine, err);
    session_close(&s);
    return ok;
}

const command plan_command = {
    .name = "plan",
    .usage = "-m FILE [--vram SIZE] [flags]",
    .summary = "Prints the memory plan, and loads nothing",
    .bit = FOR_PLAN,
    .execute = execute,
};
