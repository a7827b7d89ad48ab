#include "cli/terminal/output.h"

#define COUNT(from, field) #field, (json_int_t)(from)->field

json_t *json_of_stats(const engine_stats *stats) {
    const experts_stats *x = &stats->experts;
    return json_pack("{sI sI sI sI sI sI sI sI sI sI sI sI sI sI sI sI sI sI sI sI sf sb sb so}", "prompt_computed",
                     (json_int_t)x->prefill_computed, "prompt_ahead_bytes", (json_int_t)x->prefill_ahead_bytes,
                     COUNT(x, requests), COUNT(x, request_ns), COUNT(x, blocked_ns), COUNT(x, uses), COUNT(x, hits),
                     COUNT(x, copied), COUNT(x, computed), "guessed", (json_int_t)x->predicted, "guess_depth",
                     (json_int_t)x->prediction_depth, "guesses_used", (json_int_t)x->predictions_used, COUNT(x, filled),
                     COUNT(x, evicted), COUNT(x, link_bytes), "prompt_link_bytes", (json_int_t)x->prefill_link_bytes,
                     COUNT(x, resumed_steps), COUNT(x, pinned_bytes), COUNT(stats, vram_bytes), COUNT(stats, ram_bytes),
                     "copy_share", x->copy_share, "has_cache", stats->has_cache, "uses_graphs", stats->uses_graphs,
                     "endpoint", stats->endpoint ? json_of_text(slice_of(stats->endpoint)) : json_null());
}

bool json_print(json_t *value, FILE *out, error *err) {
    if (!value) return error_of_memory(err);
    bool ok = json_dumpf(value, out, JSON_INDENT(2) | JSON_REAL_PRECISION(6)) == 0 && fputc('\n', out) != EOF &&
              fflush(out) == 0;
    if (!ok) error_from_errno(err, "writing JSON");
    json_decref(value);
    return ok;
}

double stats_hit_rate(const engine_stats *stats) {
    return (stats->has_cache || !stats->shares_memory) && stats->experts.uses
               ? (double)stats->experts.hits / (double)stats->experts.uses
               : 1;
}

void stats_print_experts(const engine_stats *stats, FILE *out) {
    const experts_stats *x = &stats->experts;
    if (stats->endpoint && !stats->has_cache) {
        fprintf(out, "experts: %s, with no cache\n",
                stats->shares_memory ? "read in place from expertd's memory" : "computed by expertd");
    } else if (stats->has_cache && x->uses) {
        fprintf(out,
                "experts: hit rate %.1f%% of %" PRIu64 " uses; %" PRIu64 " copied in, %" PRIu64
                " computed by expertd\n",
                100 * stats_hit_rate(stats), x->uses, x->copied, x->computed);
    }
}
