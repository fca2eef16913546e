#pragma once

#include <span>
#include <vector>

#include "nybble/backends/device.h"

namespace nybble {

// A zeroed matrix in device memory that reads and writes float32, whatever its own dtype.
class DeviceMatrix {
 public:
  DeviceMatrix(Device& device, DType dtype, int64_t rows, int64_t columns);

  [[nodiscard]] const MatrixView& view() const { return view_; }

  // `values` is whole rows, which go to `first_row` and on.
  void upload(std::span<const float> values, int64_t first_row = 0);
  // Fills it with uniform values about 0.
  void randomize(uint64_t seed, float deviation = 1);
  // The chosen rows, one after another.
  [[nodiscard]] std::vector<float> download(std::span<const int64_t> rows) const;

 private:
  Device* device_;
  Buffer buffer_;
  MatrixView view_;
};

}  // namespace nybble
