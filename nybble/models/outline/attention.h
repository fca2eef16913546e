#pragma once

#include <string_view>
#include <vector>

#include "nybble/checkpoint/json.h"

namespace nybble {

struct Projection {
  std::string_view name;  // of its module
  int64_t rows = 0;
  int64_t columns = 0;
};

struct AttentionOutline {
  std::string_view module;
  std::vector<Projection> projections;  // the large ones; none for a kind of attention that is not known
};

AttentionOutline outline_attention(const Json& config, int64_t hidden, int64_t layer);

}  // namespace nybble
