#include <algorithm>
#include <array>
#include <cmath>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/core/parallel_for.h"
#include "nybble/formats/minifloat.h"

namespace nybble::cpu {
namespace {

// Normalises and turns the heads of one token, which all share its angles.
class Rotation {
 public:
  Rotation(const RopeOp& op, const float* frequencies, int position) : op_(&op) {
    for (int index = 0; index < op.heads.dimension / 2; ++index) {
      const float angle = static_cast<float>(position) * frequencies[index];
      cosines_[index] = op.magnitude * std::cos(angle);
      sines_[index] = op.magnitude * std::sin(angle);
    }
  }

  void apply(float* head, const float* norm) const {
    if (norm != nullptr) rms_normalize(head, norm, op_->norm_epsilon, head, op_->heads.dimension);
    rotate(head, cosines_.data(), sines_.data(), op_->heads.dimension / 2);
  }

 private:
  const RopeOp* op_;
  std::array<float, kMaxHeadDimension / 2> cosines_;
  std::array<float, kMaxHeadDimension / 2> sines_;
};

void write_cache(const float* head, int dimension, void* cache, int64_t offset) {
  std::transform(head, head + dimension, static_cast<uint16_t*>(cache) + offset,
                 [](float value) { return BFloat16::encode(value); });
}

void rope_token(const RopeOp& op, const RopeOp::Arguments& arguments, int64_t token) {
  const HeadShape& heads = op.heads;
  const RaggedBatch& batch = arguments.batch;
  const Rotation rotation(op, arguments.frequencies, batch.positions[token]);
  auto* source = arguments.qkv.row<float>(token);
  for (int head = 0; head < heads.query_heads; ++head, source += heads.dimension)
    rotation.apply(source, arguments.query_norm);
  for (int head = 0; head < heads.kv_heads; ++head, source += heads.dimension) {
    std::array<float, kMaxHeadDimension> key;
    std::copy_n(source, heads.dimension, key.begin());
    rotation.apply(key.data(), arguments.key_norm);
    const int64_t offset =
        batch.cache_offset(heads, batch.token_sequences[token], batch.positions[token], head);
    write_cache(key.data(), heads.dimension, arguments.cache.keys, offset);
    write_cache(source + heads.kv_width(), heads.dimension, arguments.cache.values, offset);
  }
}

Assessment assess(const RopeOp& op, int64_t tokens, const DeviceDescription& device) {
  const int64_t elements = tokens * (op.heads.query_width() + 2 * op.heads.kv_width());
  Assessment assessment{.microseconds = roofline_microseconds(device, 8.0 * static_cast<double>(elements), 0),
                        .precision = "float32, bf16 KV cache"};
  assessment.reject_unless(op.heads.dimension <= kMaxHeadDimension, "the head dimension must be at most ",
                           kMaxHeadDimension, ", not ", op.heads.dimension);
  return assessment;
}

void launch(const RopeOp& op, const RopeOp::Arguments& arguments, const LaunchContext&) {
  parallel_for(arguments.tokens(), items_per_task(arguments.qkv.columns), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) rope_token(op, arguments, token);
  });
}

}  // namespace

Kernel<RopeOp> rope_kernel() { return {"avx2_rope", Backend::kCpu, {Feature::kAvx2}, assess, launch}; }

}  // namespace nybble::cpu
