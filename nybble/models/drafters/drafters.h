// The heads that draft for a model. Each is recorded as the program's DrafterProgram, after the model.
#pragma once

#include "nybble/models/blocks/blocks.h"

namespace nybble {

struct DeepseekV4;

[[nodiscard]] inline bool drafts_with(const Model& model, DrafterKind kind) {
  return model.drafter_request && model.drafter_request->options.kind == kind;
}

void record_eagle3(Trunk trunk);
// `config` is the language model's.
void record_qwen_mtp(Trunk trunk, const Json& config, const LayerBlock& feed_forward);
// `streams` are the model's last, before their collapse.
void record_deepseek_v4_mtp(const Scope& root, const Json& config, const DeepseekV4& family, Value streams);

// Refuses a model whose family has not recorded the drafter that was asked for, and gives the drafter's
// weights their formats. The model's must have theirs.
void finish_drafter(Model& model);

}  // namespace nybble
