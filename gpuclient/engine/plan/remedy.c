/* For a plan that does not fit: the fewest and least costly of the user's settings to change. Each attempt hands some
 * of them back to the automatic fit, and names the values that it then chose. */
#include "engine/plan/internal.h"

#include <stdio.h>

enum {
    CACHE = 1,
    UBATCH = 2,
    EMBEDDINGS = 4,
    CONTEXT = 8,
    LAYERS = 16,
    SLOTS = 32,
    SHORT_CONTEXT = 64,
    CPU = 128,
    REUSE = 256
};
enum { SHORT_CONTEXT_TOKENS = 256, BY_ALL = REUSE | CACHE | UBATCH | EMBEDDINGS | CONTEXT | LAYERS };
enum { LAST_RESORTS = SHORT_CONTEXT | CPU };

static const unsigned attempts[] = {
    CACHE,
    REUSE,
    UBATCH,
    CACHE | UBATCH,
    CACHE | UBATCH | EMBEDDINGS,
    CONTEXT,
    CACHE | UBATCH | EMBEDDINGS | CONTEXT,
    BY_ALL,
    BY_ALL | SLOTS,
    BY_ALL | SLOTS | SHORT_CONTEXT,
    CPU,
    BY_ALL | SLOTS | SHORT_CONTEXT | CPU,
};

static plan_settings relax(plan_settings s, unsigned what) {
    if (what & CACHE) s.cache_experts = (choice){0};
    if (what & REUSE) s.saved_bytes = s.checkpoints = (choice){0};
    if (what & UBATCH) s.ubatch_tokens = (choice){0};
    if (what & EMBEDDINGS) s.embeddings = (choice){0};
    if (what & CONTEXT) s.context = s.may_shrink = s.least_context = (choice){0};
    if (what & LAYERS) s.device_layers = (choice){0};
    if (what & SLOTS) s.sequences = (choice){0};
    if (what & SHORT_CONTEXT) s.least_context = (choice){SHORT_CONTEXT_TOKENS, FROM_FLAG};
    return s;
}

/* Adds the flag, and sets it in `s`, when `found` is below what the plan that failed had. */
static void lower(buffer *flags, const char *name, choice *s, choice failed, choice found, bool is_forced) {
    if (found.value >= failed.value || (is_automatic(failed) && !is_forced)) return;
    *s = (choice){found.value, FROM_FLAG};
    buffer_printf(flags, " %s %" PRIu64, name, found.value);
}

/* The user's settings as they would be with the flags. */
static plan_settings write_flags(buffer *flags, plan_settings s, const plan *failed, const plan *found, unsigned what) {
    const plan_settings *was = &failed->settings, *now = &found->settings;
    lower(flags, "-ngl", &s.device_layers, was->device_layers, now->device_layers, what & CPU);
    lower(flags, "-np", &s.sequences, was->sequences, now->sequences, false);
    lower(flags, "-c", &s.context, was->context, now->context, what & CONTEXT);
    lower(flags, "-ub", &s.ubatch_tokens, was->ubatch_tokens, now->ubatch_tokens, false);
    lower(flags, "--moe-expert-cache-size", &s.cache_experts, was->cache_experts, now->cache_experts, false);
    lower(flags, "-ctxcp", &s.checkpoints, was->checkpoints, now->checkpoints, false);
    if (!is_automatic(was->saved_bytes) && now->saved_bytes.value < was->saved_bytes.value) {
        s.saved_bytes.value = now->saved_bytes.value;
        buffer_printf(flags, " --cache-ram %" PRIu64, s.saved_bytes.value / MIB);
    }
    if (now->embeddings.value != was->embeddings.value) {
        s.embeddings = (choice){now->embeddings.value, FROM_FLAG};
        buffer_printf(flags, " --embeddings-in %s", now->embeddings.value == EMBEDDINGS_IN_FILE ? "file" : "ram");
    }
    return s;
}

static bool fits(plan *p, const catalog *c, plan_settings settings) {
    error ignored;
    p->settings = settings;
    return fit_settings(p, c, &ignored) && p->fits;
}

/* Of the attempts that are last resorts, or of the others. The client then takes `*client_bytes` of `ram_bytes`. */
static bool find_flags(plan *p, const catalog *c, const plan_settings *asked, bool is_last_resort, uint64_t ram_bytes,
                       uint64_t *client_bytes) {
    for (size_t i = 0; i < COUNT_OF(attempts) && !p->remedy[0]; i++) {
        if (((attempts[i] & LAST_RESORTS) != 0) != is_last_resort) continue;
        plan trial = {.budget = attempts[i] & CPU ? (plan_budget){0} : p->budget, .facts = p->facts};
        trial.budget.ram_bytes = ram_bytes;
        if (!fits(&trial, c, relax(*asked, attempts[i]))) continue;
        buffer flags = {0};
        plan_settings advised = write_flags(&flags, *asked, p, &trial, attempts[i]);
        bool can_obey = trial.budget.is_gpu || advised.embeddings.value != EMBEDDINGS_IN_VRAM;
        if (flags.data && can_obey && fits(&trial, c, advised)) {
            snprintf(p->remedy, sizeof p->remedy, "%s", flags.data + 1);
            *client_bytes = trial.totals[TIER_RAM];
        }
        buffer_free(&flags);
    }
    return p->remedy[0];
}

/* Flags that leave room for all the experts come first, since a daemon that reads the disk is slower. */
static bool find_remedy_among(plan *p, const catalog *c, const plan_settings *asked, bool is_last_resort) {
    uint64_t ram_bytes = p->budget.ram_bytes, need_bytes = daemon_need_bytes(p, c);
    uint64_t client_bytes = p->totals[TIER_RAM];
    if (need_bytes < ram_bytes && find_flags(p, c, asked, is_last_resort, ram_bytes - need_bytes, &client_bytes)) {
        return true;
    }
    if (!need_bytes) return false;
    if (p->short_tier != TIER_DAEMON && !find_flags(p, c, asked, is_last_resort, ram_bytes, &client_bytes))
        return false;
    advise_other_daemon(p, c, client_bytes);
    return true;
}

void find_remedy(plan *p, const catalog *c, const plan_settings *asked) {
    if (!find_remedy_among(p, c, asked, false)) find_remedy_among(p, c, asked, true);
}
