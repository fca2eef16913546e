#pragma once

#include "nybble/models/blocks/blocks.h"
#include "nybble/ops/mhc_mixing.h"

namespace nybble {

// DeepSeek-V4's residual: four streams for each token, which mHC joins to the blocks. Streams are a Value of
// [tokens, 4 * hidden] activations.
//
// `mixer` names three tensors: "layers.0.hc_attn" has "layers.0.hc_attn_fn", "…_scale" and "…_base".
class MhcResidual {
 public:
  MhcResidual(Value streams, const MhcSettings& settings) : streams_(streams), settings_(settings) {}

  // A block's input: the streams collapsed, through the RMSNorm `norm`.
  Value read(const Scope& mixer, const Scope& norm);
  // Mixes in the output of the block that read last.
  void add(Value update);
  // As they stand, with a row for every token. Reading them does not hinder fusion.
  [[nodiscard]] Value streams() const { return streams_; }
  // Starts the program's head: it collapses only the rows that need logits.
  [[nodiscard]] Value finish(const Scope& mixer, const Scope& norm) const;

 private:
  struct Mixing {
    Program* program;
    Value post;
    Value combination;
  };

  Value streams_;
  MhcSettings settings_;
  std::optional<Mixing> mixing_;  // between a read and its add
};

}  // namespace nybble
