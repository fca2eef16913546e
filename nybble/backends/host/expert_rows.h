// Finds each row's scales in a quantised matrix whose rows may be sorted by expert.
#pragma once

#include <optional>

#include "nybble/ops/quantize.h"

namespace nybble::host {

struct RowScales {
  int64_t scale_row = 0;
  float global_scale = 1;
};

class ExpertRows {
 public:
  // Refuses offsets that would lead outside the view, or give two rows the same scales.
  ExpertRows(const BlockScaledShape& shape, const BlockScaledView& view, int64_t rows);

  // Empty for a row that belongs to no expert.
  [[nodiscard]] std::optional<RowScales> find(int64_t row) const;

 private:
  int64_t experts_;
  BlockScaledView view_;
};

}  // namespace nybble::host
