#include "nybble/verify/device_matrix.h"

#include <algorithm>
#include <cmath>

#include "nybble/core/parallel_for.h"
#include "nybble/core/random.h"
#include "nybble/formats/minifloat.h"

namespace nybble {

DeviceMatrix::DeviceMatrix(Device& device, DType dtype, int64_t rows, int64_t columns)
    : device_(&device),
      buffer_(device.allocate(rows * columns * size_of(dtype), "generated activations")),
      view_(MatrixView::dense(buffer_.get(), dtype, rows, columns)) {}

void DeviceMatrix::upload(std::span<const float> values, int64_t first_row) {
  void* target = view_.slice_rows(first_row, 1).data;
  const int64_t bytes = std::ssize(values) * size_of(view_.dtype);
  if (view_.dtype == DType::kFloat32) return device_->upload(target, values.data(), bytes);
  std::vector<uint16_t> codes(values.size());
  const bool float16 = view_.dtype == DType::kFloat16;
  parallel_for(std::ssize(values), 1 << 16, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      codes[index] = float16 ? Float16::encode(values[index]) : BFloat16::encode(values[index]);
    }
  });
  device_->upload(target, codes.data(), bytes);
}

// A block of rows at a time, to keep the host's copy small.
void DeviceMatrix::randomize(uint64_t seed, float deviation) {
  constexpr int64_t kBlockRows = 1024;
  std::vector<float> block;
  for (int64_t first = 0; first < view_.rows; first += kBlockRows) {
    block.resize(std::min(kBlockRows, view_.rows - first) * view_.columns);
    parallel_for(std::ssize(block), 1 << 16, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        block[index] = (2 * random_unit(seed + first, index) - 1) * std::sqrt(3.0F) * deviation;
      }
    });
    upload(block, first);
  }
}

std::vector<float> DeviceMatrix::download(std::span<const int64_t> rows) const {
  std::vector<float> values(rows.size() * view_.columns);
  std::vector<uint16_t> codes(view_.columns);
  const int64_t row_bytes = view_.columns * size_of(view_.dtype);
  float* target = values.data();
  for (const int64_t row : rows) {
    if (view_.dtype == DType::kFloat32) {
      device_->download(target, view_.row<float>(row), row_bytes);
    } else {
      device_->download(codes.data(), view_.row<uint16_t>(row), row_bytes);
      std::ranges::transform(codes, target,
                             view_.dtype == DType::kFloat16 ? Float16::decode : BFloat16::decode);
    }
    target += view_.columns;
  }
  return values;
}

}  // namespace nybble
