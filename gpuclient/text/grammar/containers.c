/* The rules of objects and arrays. */
#include "text/grammar/schema.h"

#include <string.h>

static value_style inner_style(value_style style) {
    if (style == STYLE_TAGGED_CALL) return STYLE_TAGGED_VALUE;
    return style == STYLE_QUOTED ? STYLE_QUOTED : STYLE_JSON;
}

/* The style of a container's own brackets, separators and keys. */
static value_style own_style(const conjunction *all) {
    return all->style == STYLE_TAGGED_VALUE ? STYLE_JSON : all->style;
}

static rule_id space_of(const compiler *c, const conjunction *all) {
    return own_style(all) == STYLE_JSON ? c->space : EMPTY;
}

static rule_id enclose(compiler *c, const conjunction *all, const char *open, rule_id inside, const char *close) {
    builder *b = c->b;
    rule_id end = rule_sequence(b, space_of(c, all), rule_after(b, close, EMPTY));
    return rule_after(b, open, rule_sequence(b, space_of(c, all), rule_sequence(b, inside, end)));
}

/* ---- Objects. */

/* What follows the key `name`, or any key that is not named when that is NULL. */
static rule_id member_value(compiler *c, const conjunction *all, const char *name) {
    conjunction member = {.style = inner_style(all->style)};
    for (uint32_t i = 0; i < all->count; i++) {
        const json_t *own = json_object_get(json_object_get(all->schemas[i], "properties"), name);
        conjunction_add(c, &member, own ? own : json_object_get(all->schemas[i], "additionalProperties"));
    }
    rule_id value = schema_rule(c, &member);
    if (all->style != STYLE_TAGGED_CALL) return rule_sequence(c->b, space_of(c, all), value);
    return rule_sequence(c->b, value, rule_after(c->b, c->syntax->value_close, EMPTY));
}

/* An object from each member's name, in the schema's order, to whether it is required. */
static json_t *gather_names(compiler *c, const conjunction *all) {
    json_t *names = json_object();
    int failures = !names;
    for (uint32_t i = 0; i < all->count; i++) {
        const char *name;
        const json_t *member;
        json_object_foreach(json_object_get(all->schemas[i], "properties"), name, member) {
            if (builder_spend(c->b, 20)) failures |= json_object_set(names, name, json_false());
        }
    }
    for (uint32_t i = 0; i < all->count; i++) {
        const json_t *required = json_object_get(all->schemas[i], "required");
        for (size_t k = 0; k < json_array_size(required) && builder_spend(c->b, 20); k++) {
            const json_t *name = json_array_get(required, k);
            if (!json_is_string(name)) continue;
            if (strlen(json_string_value(name)) != json_string_length(name))
                keyword_refuse(c, "required", "holds U+0000");
            failures |= json_object_set(names, json_string_value(name), json_true());
        }
    }
    if (failures) builder_fail(c->b, "out of memory");
    return names;
}

/* A schema that lists properties allows others by default, but its writer does not expect any. */
static bool invites_others(const conjunction *all) {
    for (uint32_t i = 0; i < all->count; i++) {
        if (json_is_false(json_object_get(all->schemas[i], "additionalProperties"))) return false;
    }
    return conjunction_find(all, "additionalProperties") || !conjunction_find(all, "properties");
}

/* A member whose key is none of `names`. */
static rule_id other_member(compiler *c, const conjunction *all, json_t *names) {
    builder *b = c->b;
    value_style style = own_style(all);
    buffer patterns = {0};
    if (style != STYLE_JSON) patterns_add(&patterns, MATCHING, "^[\\w.-]+$");
    if (json_object_size(names)) {
        const char *name;
        const json_t *is_required;
        buffer_printf(&patterns, "%c^([]", AVOIDING);
        json_object_foreach(names, name, is_required) {
            buffer_printf(&patterns, "|");
            pattern_quote(&patterns, slice_of(name));
        }
        buffer_printf(&patterns, ")$%c", 0);
    }
    bool had_failed = b->failed;
    rule_id key = rule_text(b, (rule){.most = UNBOUNDED, .has_escapes = style == STYLE_JSON}, &patterns);
    if (b->failed && !had_failed) {
        /* There are too many names to avoid. An object of only the named members is valid too. */
        b->failed = false;
        return NEVER;
    }
    const char *open = style == STYLE_JSON ? "\"" : "";
    const char *close = style == STYLE_JSON ? "\":" : ":";
    if (style == STYLE_TAGGED_CALL) {
        open = c->syntax->key_open;
        close = c->syntax->key_close;
    }
    return rule_after(b, open, rule_sequence(b, key, rule_after(b, close, member_value(c, all, NULL))));
}

rule_id object_rule(compiler *c, const conjunction *all) {
    json_t *names = gather_names(c, all);
    buffer list = {0};
    const char *name;
    const json_t *is_required;
    json_object_foreach(names, name, is_required) {
        if (c->b->failed) break;
        buffer key = {0};
        literal_spell_key(c, own_style(all), slice_of(name), &key);
        entries_add(c->b, &list, &key, member_value(c, all, name), json_is_true(is_required));
    }
    bool is_tagged = all->style == STYLE_TAGGED_CALL;
    rule shape = {.kind = RULE_MEMBERS, .is_ordered = !c->is_relaxed};
    shape.head = is_tagged ? EMPTY : rule_after(c->b, ",", space_of(c, all));
    shape.tail = invites_others(all) ? other_member(c, all, names) : NEVER;
    json_decref(names);
    rule_id members = rule_of_entries(c->b, shape, &list);
    return is_tagged ? members : enclose(c, all, "{", members, "}");
}

/* ---- Arrays. Before draft 2020, prefixItems was a list in `items`, and `items` was additionalItems. */

static const json_t *prefix_of(const json_t *schema) {
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

static rule_id item_rule(compiler *c, const conjunction *all, size_t index) {
    conjunction item = {.style = inner_style(all->style)};
    for (uint32_t i = 0; i < all->count; i++) {
        const json_t *schema = all->schemas[i];
        const json_t *own = json_array_get(prefix_of(schema), index);
        const char *rest = json_is_array(json_object_get(schema, "items")) ? "additionalItems" : "items";
        conjunction_add(c, &item, own ? own : json_object_get(schema, rest));
    }
    rule_id value = schema_rule(c, &item);
    return index ? rule_after(c->b, ",", rule_sequence(c->b, space_of(c, all), value)) : value;
}

rule_id array_rule(compiler *c, const conjunction *all) {
    rule counts = conjunction_counts(all, "minItems", "maxItems");
    if (counts.least > counts.most) return NEVER;
    /* The leading items that get a rule each: the first, which has no comma, and those of prefixItems. */
    uint32_t singles = 1;
    for (uint32_t i = 0; i < all->count; i++) singles = MAX(singles, json_array_size(prefix_of(all->schemas[i])));
    singles = MIN(singles, counts.most);

    uint32_t most = counts.most == UNBOUNDED ? UNBOUNDED : counts.most - singles;
    rule_id rest =
        most ? rule_repeat(c->b, item_rule(c, all, singles), MAX(counts.least, singles) - singles, most) : EMPTY;
    for (uint32_t i = singles; i-- > 0 && !c->b->failed;) {
        rest = rule_sequence(c->b, item_rule(c, all, i), rest);
        if (i >= counts.least) rest = rule_either(c->b, rest, EMPTY);
    }
    return enclose(c, all, "[", rest, "]");
}
