#include "nybble/verify/trial.h"

#include <algorithm>
#include <numeric>

#include "nybble/verify/generated_stack.h"

namespace nybble::verify {
namespace {

// Calls visit(row, its part of `values`) for each row of `cache`, which is host memory.
template <class Visit>
void for_each_row(KvFormat format, HeadShape heads, std::vector<uint8_t>& cache, std::span<float> values,
                  Visit visit) {
  const KvLayout layout(format, {.kv_heads = 1, .dimension = heads.dimension});
  for (int64_t row = 0; row < std::ssize(values) / heads.dimension; ++row) {
    visit(layout.row(cache.data(), row / kPageTokens, 0, static_cast<int>(row % kPageTokens)),
          values.subspan(row * heads.dimension, heads.dimension));
  }
}

}  // namespace

MatrixView Trial::random(DType dtype, int64_t rows, int64_t columns, float deviation) {
  DeviceMatrix& matrix = matrices_.emplace_back(*device_, dtype, rows, columns);
  matrix.randomize(mix_bits(++seeds_), deviation);
  return matrix.view();
}

MatrixView Trial::activations(int64_t columns) {
  std::vector<float> values(tokens_ * columns);
  ++seeds_;
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = BFloat16::decode(BFloat16::encode(4 * random_unit(seeds_, index) - 2));
  }
  return upload_activations(values, columns);
}

MatrixView Trial::coarse_activations(int64_t columns) {
  std::vector<float> values(tokens_ * columns);
  ++seeds_;
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = (static_cast<float>(random_bits(seeds_, index) % 15) - 7) / 4;
  }
  // The largest of each row, which makes its scale a power of two.
  for (int64_t row = 0; row < tokens_; ++row) values[row * columns + row % columns] = 2;
  return upload_activations(values, columns);
}

MatrixView Trial::upload_activations(const std::vector<float>& values, int64_t columns) {
  DeviceMatrix& matrix = matrices_.emplace_back(*device_, activation_dtype_, tokens_, columns);
  matrix.upload(values);
  return matrix.view();
}

void* Trial::random_cache(KvFormat format, HeadShape heads, int64_t pages, float scale) {
  std::vector<float> values(pages * kPageTokens * heads.kv_width());
  ++seeds_;
  for (size_t index = 0; index < values.size(); ++index) values[index] = 4 * random_unit(seeds_, index) - 2;
  std::vector<uint8_t> cache(pages * KvLayout(format, heads).page_bytes());
  for_each_row(format, heads, cache, values,
               [&](KvRow row, std::span<float> head) { encode_kv_row(format, scale, head, row); });
  return store(cache);
}

PackedWeight Trial::weight(const WeightShape& shape, bool bias) {
  const WeightStack stack = generated_stack(shape, bias, ++seeds_);
  return stack.pack(add_arena(stack.arena_bytes(device_->description().backend)), {}, shape.activations);
}

MatrixView Trial::output(DType dtype, int64_t columns) {
  const MatrixView view = matrices_.emplace_back(*device_, dtype, tokens_, columns).view();
  compare(view, columns);
  return view;
}

void Trial::compare(const MatrixView& matrix, int64_t columns) {
  const DeviceMatrix& owner =
      *std::ranges::find(matrices_, matrix.data, [](const DeviceMatrix& each) { return each.view().data; });
  readers_.emplace_back([&owner, columns] {
    std::vector<int64_t> rows(owner.view().rows);
    std::iota(rows.begin(), rows.end(), 0);
    const std::vector<float> all = owner.download(rows);
    std::vector<float> kept;
    for (const int64_t row : rows) {
      const auto first = all.begin() + row * owner.view().columns;
      kept.insert(kept.end(), first, first + columns);
    }
    return kept;
  });
}

void* Trial::output_cache(KvFormat format, HeadShape heads, int64_t pages) {
  const int64_t bytes = pages * KvLayout(format, heads).page_bytes();
  void* address = store(std::vector<uint8_t>(bytes));
  readers_.emplace_back([=, device = device_] {
    std::vector<uint8_t> cache(bytes);
    device->download(cache.data(), address, bytes);
    std::vector<float> values(pages * kPageTokens * heads.kv_width());
    for_each_row(format, heads, cache, values,
                 [&](KvRow row, std::span<float> head) { decode_kv_row(format, 1, row, head); });
    return values;
  });
  return address;
}

LaunchContext Trial::context(int64_t workspace_bytes) {
  std::byte* workspace = store(std::vector(workspace_bytes, std::byte{0xFF}));
  // Kernels may fetch their weights before the queue reaches them.
  device_->synchronize();
  return {&device_->description(), device_->stream(), workspace, workspace_bytes};
}

std::vector<std::vector<float>> Trial::results() const {
  std::vector<std::vector<float>> values(readers_.size());
  std::ranges::transform(readers_, values.begin(), [](const auto& read) { return read(); });
  return values;
}

Arena& Trial::add_arena(int64_t bytes) {
  return arenas_.emplace_back(*device_, std::max<int64_t>(bytes, 1), "a kernel's check");
}

}  // namespace nybble::verify
