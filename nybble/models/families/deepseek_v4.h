#pragma once

#include "nybble/models/blocks/compressed_attention.h"
#include "nybble/models/blocks/mhc_residual.h"

namespace nybble {

// The settings that DeepSeek-V4's layers and its draft blocks share.
struct DeepseekV4 {
  DecoderSettings decoder;
  CompressedAttentionSettings attention;
  ExpertSettings experts;  // of a layer with a learned router
  MhcSettings mixing;

  static DeepseekV4 read(const Json& config);

  // Attention and experts, with their tensors below `layer`. A `hashed` layer looks its experts up by token.
  void record_layer(const Scope& layer, MhcResidual& residual, int ratio = 0, bool hashed = false) const;
};

}  // namespace nybble
