// What Qwen3-Next, Qwen3.5 and Qwen3.6 share.
#pragma once

#include "nybble/models/blocks/blocks.h"
#include "nybble/models/blocks/delta_net.h"

namespace nybble {

struct QwenHybrid {
  DecoderSettings decoder;
  DeltaNetSettings delta_net;
  std::vector<bool> recurrent;  // by layer: Gated DeltaNet, or else gated attention
  Json config;                  // the language model's

  static QwenHybrid read(const Json& config);
  // Routed experts and a gated shared one.
  [[nodiscard]] ExpertSettings read_experts() const;

  void record(const Scope& root, const LayerBlock& feed_forward) const;
};

}  // namespace nybble
