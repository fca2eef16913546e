#include "tests/support/host_rows.h"

#include <algorithm>
#include <random>

namespace nybble::test {

HostRows::HostRows(const std::vector<RowRange>& ranges, int page_rows, int row_bytes)
    : page_rows_(page_rows),
      row_bytes_(row_bytes),
      stride_(ceil_div(std::ranges::max(ranges, {}, &RowRange::end).end, page_rows) + 1),
      page_table_(ranges.size() * stride_) {
  std::vector<int32_t*> used;
  for (size_t sequence = 0; sequence < ranges.size(); ++sequence) {
    for (int page = ranges[sequence].first / page_rows; page * page_rows < ranges[sequence].end; ++page)
      used.push_back(&page_table_[sequence * stride_ + page]);
  }
  std::ranges::shuffle(used, std::mt19937(page_rows + row_bytes));
  int32_t pages = 1;
  for (int32_t* entry : used) *entry = pages++;
  bytes_.assign(int64_t{pages} * page_rows * row_bytes, kKvNanMark);
}

void HostRows::share_prefix(int sequence, int owner, int rows) {
  std::copy_n(&page_table_[int64_t{owner} * stride_], rows / page_rows_,
              &page_table_[int64_t{sequence} * stride_]);
}

PagedRows HostRows::upload(Rig& rig, const std::string& name) const {
  if (bytes_.empty()) return {};
  return {reinterpret_cast<std::byte*>(rig.in_place_bytes(name, bytes_)),
          rig.input(name + "'s page table", page_table_), stride_};
}

void HostRows::download(const Rig& rig, const PagedRows& uploaded) {
  if (!bytes_.empty()) bytes_ = rig.read_bytes(reinterpret_cast<uint8_t*>(uploaded.pages));
}

}  // namespace nybble::test
