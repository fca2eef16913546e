// To add a family, write its function in this folder and list it in families.cpp.
#pragma once

#include "nybble/models/blocks/blocks.h"

namespace nybble {

// Records the family that config.json names, and refuses any other.
void record_family(const Json& config, const Scope& root);

// What config.json calls its model, if that is of no family.
std::optional<std::string> unknown_architecture(const Json& config);

void record_deepseek_v4(const Json& config, const Scope& root);
void record_gpt_oss(const Json& config, const Scope& root);
void record_granite_moe(const Json& config, const Scope& root);
void record_llama(const Json& config, const Scope& root);
void record_qwen3(const Json& config, const Scope& root);
void record_qwen3_5(const Json& config, const Scope& root);
void record_qwen3_5_moe(const Json& config, const Scope& root);
void record_qwen3_moe(const Json& config, const Scope& root);
void record_qwen3_next(const Json& config, const Scope& root);

}  // namespace nybble
