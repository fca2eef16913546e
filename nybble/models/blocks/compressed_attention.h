// DeepSeek-V4's attention: its settings, and the projections around attend_to_latents().
#pragma once

#include "nybble/models/blocks/scope.h"
#include "nybble/models/blocks/settings.h"

namespace nybble {

struct CompressedAttentionSettings {
  int heads = 0;
  int dimension = 0;
  int rotated = 0;  // the last elements of a head
  int window = 0;
  int64_t query_rank = 0;
  int output_groups = 0;
  int64_t output_rank = 0;  // of each group
  int index_heads = 0;
  int index_dimension = 0;
  int index_top_k = 0;
  float norm_epsilon = 0;
  // A layer uses one of these for everything that it rotates.
  std::vector<float> window_frequencies = {};      // at ratio 0
  std::vector<float> compressed_frequencies = {};  // at any other
};

CompressedAttentionSettings read_compressed_attention(const Json& config, const DecoderSettings& decoder);

// By layer, the tokens to a compressed entry: 4, 128, or 0 for a layer that has only its window.
std::vector<int> read_compression_ratios(const Json& config, int64_t layers);

Value compressed_attention(const Scope& module, Value input, const CompressedAttentionSettings& settings,
                           int ratio);

}  // namespace nybble
