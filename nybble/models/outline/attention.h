// The projections of each kind of attention. Those with a few dozen rows, such as decay gates, are left out.
#pragma once

#include <string_view>
#include <vector>

#include "nybble/models/outline/settings.h"

namespace nybble {

struct Projection {
  std::string_view name;  // of its module
  int64_t rows = 0;
  int64_t columns = 0;
};

struct AttentionOutline {
  std::vector<Projection> projections;
};

AttentionOutline grouped_query_attention(const OutlineSettings& config, int64_t layer);
AttentionOutline latent_attention(const OutlineSettings& config, int64_t layer);
AttentionOutline eagle3_attention(const OutlineSettings& config, int64_t layer);
AttentionOutline kimi_attention(const OutlineSettings& config, int64_t layer);

}  // namespace nybble
