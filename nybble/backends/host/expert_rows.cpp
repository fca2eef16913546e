#include "nybble/backends/host/expert_rows.h"

#include <algorithm>

#include "nybble/core/error.h"

namespace nybble::host {

ExpertRows::ExpertRows(const BlockScaledShape& shape, const BlockScaledView& view, int64_t rows)
    : experts_(shape.experts), view_(view) {
  if (experts_ == 0) return;
  const int32_t* starts = view.expert_offsets;
  require(starts[0] == 0 && std::is_sorted(starts, starts + experts_ + 1) && starts[experts_] <= rows,
          "expert_offsets must start at 0, never fall, and end at no more than the ", rows, " rows");
  int64_t used_rows = 0;
  for (int64_t expert = 0; expert < experts_; ++expert) {
    const int64_t count = starts[expert + 1] - starts[expert];
    const int64_t first = view.blockscale_offsets[expert];
    if (count == 0) continue;
    require(first % kScaleTileRows == 0 && first >= used_rows && first + count <= view.scale_rows,
            "blockscale_offsets must sum the experts' row counts, each rounded up to ", kScaleTileRows,
            ", within the ", view.scale_rows, " rows of scales; entry ", expert, " is ", first);
    used_rows = first + count;
  }
}

std::optional<RowScales> ExpertRows::find(int64_t row) const {
  int64_t expert = 0;
  if (experts_ > 0) {
    const int32_t* starts = view_.expert_offsets;
    expert = std::upper_bound(starts, starts + experts_ + 1, row) - starts - 1;
    if (expert == experts_) return std::nullopt;
    row += view_.blockscale_offsets[expert] - starts[expert];
  }
  return RowScales{row, view_.global_scales != nullptr ? view_.global_scales[expert] : 1};
}

}  // namespace nybble::host
