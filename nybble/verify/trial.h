#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "nybble/layers/arena.h"
#include "nybble/ops/paged_kv.h"
#include "nybble/plan/kernel.h"
#include "nybble/verify/device_matrix.h"
#include "nybble/verify/guarded_buffer.h"

namespace nybble::verify {

// The memory of one launch. The same calls give the same values on any device, so two trials' results can be
// compared. All of it but the weights is guarded.
class Trial {
 public:
  Trial(Device& device, int64_t tokens, DType activation_dtype)
      : device_(&device), tokens_(tokens), activation_dtype_(activation_dtype) {}

  [[nodiscard]] int64_t tokens() const { return tokens_; }
  [[nodiscard]] DType activation_dtype() const { return activation_dtype_; }

  MatrixView random(DType dtype, int64_t rows, int64_t columns, float deviation = 1);
  const float* floats(int64_t count, float deviation = 1) {
    return random(DType::kFloat32, 1, count, deviation).row<float>(0);
  }
  // The tokens as one run, with no page table.
  RaggedBatch one_run(int32_t first_position);
  // [tokens, columns], of values that every dtype holds.
  MatrixView activations(int64_t columns) { return activations(tokens_, columns); }
  MatrixView activations(int64_t rows, int64_t columns);
  // The same, of values that quantise to small integers in FP8, so that a product's sums are exact.
  MatrixView coarse_activations(int64_t columns);
  // Keys or values.
  void* random_cache(KvFormat format, HeadShape heads, int64_t pages, float scale);
  PackedWeight weight(const WeightShape& shape, bool bias);
  // Null if there are no values.
  template <class Element>
  Element* store(const std::vector<Element>& values) {
    return reinterpret_cast<Element*>(store_bytes(std::as_bytes(std::span(values))));
  }

  // Each of these adds one of the results.
  MatrixView output(DType dtype, int64_t columns);
  // The first `columns` of a matrix that this trial gave out.
  void compare(const MatrixView& matrix, int64_t columns);
  // Zeroed keys or values, which are compared as the numbers that they stand for.
  void* output_cache(KvFormat format, HeadShape heads, int64_t pages);
  // Zeroed bytes, which are compared as `decode` reads them.
  uint8_t* output_bytes(int64_t count, std::function<std::vector<float>(std::span<uint8_t>)> decode);
  template <class Integer>
  Integer* output_integers(int64_t count) {
    Integer* address = store(std::vector<Integer>(count));
    readers_.emplace_back([device = device_, address, count] {
      std::vector<Integer> values(count);
      device->download(values.data(), address, count * sizeof(Integer));
      return std::vector<float>(values.begin(), values.end());
    });
    return address;
  }

  // Its workspace is full of NaN.
  LaunchContext context(int64_t workspace_bytes);
  // Waits for the device, and throws if a guard has been written.
  [[nodiscard]] std::vector<std::vector<float>> results() const;

 private:
  MatrixView upload_activations(const std::vector<float>& values, int64_t columns);
  MatrixView guarded_copy(const DeviceMatrix& source);
  std::byte* store_bytes(std::span<const std::byte> bytes);
  std::byte* add_buffer(int64_t bytes);

  Device* device_;
  int64_t tokens_;
  DType activation_dtype_;
  uint64_t seeds_ = 0;
  std::deque<GuardedBuffer> buffers_;
  std::deque<DeviceMatrix> matrices_;  // which convert to and from float32; no kernel sees them
  std::deque<Arena> weights_;
  std::vector<std::function<std::vector<float>()>> readers_;
};

}  // namespace nybble::verify
