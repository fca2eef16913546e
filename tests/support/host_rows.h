#pragma once

#include <string>
#include <vector>

#include "nybble/ops/latent.h"
#include "tests/support/rig.h"

namespace nybble::test {

struct RowRange {
  int first = 0;
  int end = 0;
};

// PagedRows on the host. Its pages are in a shuffled order, and start full of NaN. Unused entries of the page
// table name a page that no sequence owns.
class HostRows {
 public:
  HostRows() = default;
  // A range for each sequence. Only their pages are given out, so indices can be huge.
  HostRows(const std::vector<RowRange>& ranges, int page_rows, int row_bytes);

  uint8_t* row(int sequence, int index) { return view().row(sequence, index, page_rows_, row_bytes_); }
  // Gives `sequence` the pages of the first `rows` of `owner`.
  void share_prefix(int sequence, int owner, int rows);

  // Null if it has no pages.
  PagedRows upload(Rig& rig, const std::string& name) const;
  void download(const Rig& rig, const PagedRows& uploaded);
  PagedRows view() { return {reinterpret_cast<std::byte*>(bytes_.data()), page_table_.data(), stride_}; }

  bool operator==(const HostRows&) const = default;

 private:
  int page_rows_ = 0;
  int row_bytes_ = 0;
  int32_t stride_ = 0;
  std::vector<int32_t> page_table_;
  std::vector<uint8_t> bytes_;
};

}  // namespace nybble::test
