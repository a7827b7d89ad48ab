/* llama-server's --rope-* and --yarn-* flags. */
#pragma once

#include "cli/flags/options.h"
#include "model/model.h"

rope_settings rope_settings_of(const setting *options);
void rope_flags_check(const setting *options, buffer *complaints);
