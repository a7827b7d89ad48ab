/* Private to this module. */
#pragma once

#include "catalog/catalog.h"

/* An absent key reads as 0. */
bool catalog_read_count(const gguf *file, slice architecture, const char *key, int64_t most, int64_t *out, error *err);
bool catalog_has_layer(const gguf *file, uint32_t layer);
