/* Which keywords can be enforced, and what their values must be. One that is not listed asserts nothing. */
#include "text/grammar/schema.h"

#include <string.h>

enum {
    NUMBER = JSON_TYPE_INTEGER | JSON_TYPE_FRACTION,
    SCHEMA = JSON_TYPE_OBJECT | JSON_TYPE_BOOLEAN,
    COUNT = JSON_TYPE_INTEGER
};

static const struct {
    const char *name;
    unsigned types;
} enforced[] = {
    {"$ref", JSON_TYPE_STRING},
    {"additionalItems", SCHEMA},
    {"additionalProperties", SCHEMA},
    {"allOf", JSON_TYPE_ARRAY},
    {"anyOf", JSON_TYPE_ARRAY},
    {"enum", JSON_TYPE_ARRAY},
    {"exclusiveMaximum", NUMBER | JSON_TYPE_BOOLEAN},
    {"exclusiveMinimum", NUMBER | JSON_TYPE_BOOLEAN},
    {"format", JSON_TYPE_STRING},
    {"items", SCHEMA | JSON_TYPE_ARRAY},
    {"maxItems", COUNT},
    {"maxLength", COUNT},
    {"maximum", NUMBER},
    {"minItems", COUNT},
    {"minLength", COUNT},
    {"minimum", NUMBER},
    {"oneOf", JSON_TYPE_ARRAY},
    {"pattern", JSON_TYPE_STRING},
    {"prefixItems", JSON_TYPE_ARRAY},
    {"properties", JSON_TYPE_OBJECT},
    {"required", JSON_TYPE_ARRAY},
};

static const char *const refused[] = {
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "maxProperties",
    "not",
    "patternProperties",
    "minProperties",
    "multipleOf",
    "propertyNames",
    "uniqueItems",
    "unevaluatedItems",
    "unevaluatedProperties",
};

void keyword_refuse(compiler *c, const char *keyword, const char *reason) {
    if (!c->is_relaxed) builder_fail(c->b, "'%s' %s", keyword, reason);
}

/* Whether a keyword that cannot be enforced asks for nothing. Schema generators write such keywords. */
static bool holds_anyway(const json_t *schema, const char *keyword, const json_t *value) {
    if (strcmp(keyword, "uniqueItems") == 0) return json_is_false(value);
    if (strcmp(keyword, "minProperties") == 0) return json_is_integer(value) && json_integer_value(value) == 0;
    if (strcmp(keyword, "multipleOf") == 0)
        return json_number_value(value) == 1 && schema_stated_types(schema) == JSON_TYPE_INTEGER;
    return strcmp(keyword, "propertyNames") == 0 && json_object_size(value) == 1 &&
           schema_stated_types(value) == JSON_TYPE_STRING;
}

static bool is_well_formed(const char *keyword, unsigned types, const json_t *value) {
    if (!(schema_type_of_value(value) & types) || (types == COUNT && json_number_value(value) < 0)) return false;
    if (strstr(keyword, "Of")) return json_array_size(value) > 0;
    for (size_t i = 0; strcmp(keyword, "required") == 0 && i < json_array_size(value); i++) {
        if (!json_is_string(json_array_get(value, i))) return false;
    }
    return true;
}

void keywords_check(compiler *c, const json_t *schema) {
    if (c->is_relaxed) return;
    if (!(schema_type_of_value(schema) & SCHEMA)) builder_fail(c->b, "a schema is neither an object nor a boolean");
    if (!schema_stated_types(schema)) keyword_refuse(c, "type", "is not a type or a list of types");
    for (size_t i = 0; i < COUNT_OF(enforced); i++) {
        const json_t *value = json_object_get(schema, enforced[i].name);
        if (value && !is_well_formed(enforced[i].name, enforced[i].types, value))
            keyword_refuse(c, enforced[i].name, "has a value that JSON Schema does not allow");
    }
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        const json_t *value = json_object_get(schema, refused[i]);
        if (value && !holds_anyway(schema, refused[i], value)) keyword_refuse(c, refused[i], "cannot be enforced");
    }
}
