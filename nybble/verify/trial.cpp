#include "nybble/verify/trial.h"

#include <algorithm>
#include <numeric>

#include "nybble/verify/generated_stack.h"

namespace nybble::verify {
namespace {

constexpr std::string_view kPurpose = "a kernel's check";

// Calls visit(row, its part of `values`) for each row of `cache`, which is host memory.
template <class Visit>
void for_each_row(KvFormat format, HeadShape heads, std::span<uint8_t> cache, std::span<float> values,
                  Visit visit) {
  const KvLayout layout(format, {.kv_heads = 1, .dimension = heads.dimension});
  for (int64_t row = 0; row < std::ssize(values) / heads.dimension; ++row) {
    visit(layout.row(cache.data(), row / kPageTokens, 0, static_cast<int>(row % kPageTokens)),
          values.subspan(row * heads.dimension, heads.dimension));
  }
}

// As many columns as the target has.
RowCopy row_copy(const MatrixView& target, const MatrixView& source) {
  const int64_t size = size_of(target.dtype);
  return {.target = target.data,
          .source = source.data,
          .bytes = target.columns * size,
          .count = target.rows,
          .target_stride = target.row_stride * size,
          .source_stride = source.row_stride * size};
}

}  // namespace

MatrixView Trial::random(DType dtype, int64_t rows, int64_t columns, float deviation) {
  DeviceMatrix& matrix = matrices_.emplace_back(*device_, dtype, rows, columns);
  matrix.randomize(mix_bits(++seeds_), deviation);
  return guarded_copy(matrix);
}

RaggedBatch Trial::one_run(int32_t first_position) {
  std::vector<int32_t> positions(tokens_);
  std::iota(positions.begin(), positions.end(), first_position);
  return {.sequences = 1,
          .run_starts = store(std::vector{0, static_cast<int32_t>(tokens_)}),
          .token_sequences = store(std::vector<int32_t>(tokens_)),
          .positions = store(positions)};
}

MatrixView Trial::activations(int64_t rows, int64_t columns) {
  std::vector<float> values(rows * columns);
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
  DeviceMatrix& matrix =
      matrices_.emplace_back(*device_, activation_dtype_, std::ssize(values) / columns, columns);
  matrix.upload(values);
  return guarded_copy(matrix);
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
  const int64_t bytes =
      std::max<int64_t>(stack.arena_bytes(device_->description().backend, shape.activations), 1);
  return stack.pack(weights_.emplace_back(*device_, bytes, kPurpose), {}, shape.activations);
}

MatrixView Trial::output(DType dtype, int64_t columns) {
  const MatrixView view =
      MatrixView::dense(add_buffer(tokens_ * columns * size_of(dtype)), dtype, tokens_, columns);
  compare(view, columns);
  return view;
}

void Trial::compare(const MatrixView& matrix, int64_t columns) {
  const DeviceMatrix& kept = matrices_.emplace_back(*device_, matrix.dtype, matrix.rows, columns);
  readers_.emplace_back([device = device_, matrix, &kept] {
    device->queue_copy(row_copy(kept.view(), matrix));
    std::vector<int64_t> rows(matrix.rows);
    std::iota(rows.begin(), rows.end(), 0);
    return kept.download(rows);
  });
}

void* Trial::output_cache(KvFormat format, HeadShape heads, int64_t pages) {
  return output_bytes(pages * KvLayout(format, heads).page_bytes(), [=](std::span<uint8_t> cache) {
    std::vector<float> values(pages * kPageTokens * heads.kv_width());
    for_each_row(format, heads, cache, values,
                 [&](KvRow row, std::span<float> head) { decode_kv_row(format, 1, row, head); });
    return values;
  });
}

uint8_t* Trial::output_bytes(int64_t count, std::function<std::vector<float>(std::span<uint8_t>)> decode) {
  uint8_t* address = store(std::vector<uint8_t>(count));
  readers_.emplace_back([=, device = device_, decode = std::move(decode)] {
    std::vector<uint8_t> bytes(count);
    device->download(bytes.data(), address, count);
    return decode(bytes);
  });
  return address;
}

LaunchContext Trial::context(int64_t workspace_bytes) {
  const GuardedBuffer& workspace = buffers_.emplace_back(GuardedBuffer::workspace(*device_, workspace_bytes));
  // Kernels may fetch their weights before the queue reaches them.
  device_->synchronize();
  return workspace.context();
}

std::vector<std::vector<float>> Trial::results() const {
  for (const GuardedBuffer& buffer : buffers_) {
    if (const auto offset = buffer.stray_write())
      fail("a stray write at byte ", *offset, " of a buffer of ", buffer.bytes(), " bytes");
  }
  std::vector<std::vector<float>> values(readers_.size());
  std::ranges::transform(readers_, values.begin(), [](const auto& read) { return read(); });
  return values;
}

MatrixView Trial::guarded_copy(const DeviceMatrix& source) {
  MatrixView copy = source.view();
  copy.data = add_buffer(copy.rows * copy.columns * size_of(copy.dtype));
  device_->queue_copy(row_copy(copy, source.view()));
  return copy;
}

std::byte* Trial::store_bytes(std::span<const std::byte> bytes) {
  if (bytes.empty()) return nullptr;
  std::byte* copy = add_buffer(std::ssize(bytes));
  device_->upload(copy, bytes.data(), std::ssize(bytes));
  return copy;
}

std::byte* Trial::add_buffer(int64_t bytes) {
  return buffers_.emplace_back(*device_, bytes, kPurpose).data();
}

}  // namespace nybble::verify
