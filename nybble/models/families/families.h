// To add a family, write its reader in this folder and list it in families.cpp.
#pragma once

#include "nybble/models/blueprint.h"

namespace nybble {

// Picks the family that config.json names, and refuses any other.
Blueprint read_family(const Json& config);

// What config.json calls its model, if that is of no family.
std::optional<std::string> unknown_architecture(const Json& config);

Blueprint read_gpt_oss(const Json& config);
Blueprint read_granite_moe(const Json& config);
Blueprint read_llama(const Json& config);
Blueprint read_qwen3(const Json& config);
Blueprint read_qwen3_moe(const Json& config);

}  // namespace nybble
