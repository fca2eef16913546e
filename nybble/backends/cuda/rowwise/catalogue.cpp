#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/rowwise/launchers.h"

namespace nybble::cuda {
namespace {

Assessment assess_embedding(const EmbeddingOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_one_pass(tokens * op.table.columns * 6, device);
  assessment.reject_unless(op.table.columns % 4 == 0, "needs a width that is a multiple of 4, not ",
                           op.table.columns);
  return assessment;
}

Assessment assess_join(const JoinOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_one_pass(op.bytes(tokens), device);
  assessment.reject_unless(op.width % 8 == 0, "needs a width that is a multiple of 8, not ", op.width);
  return assessment;
}

}  // namespace

Assessment assess_rope(const RopeOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment =
      assess_one_pass(tokens * (op.heads.query_width() + 2 * op.heads.kv_width()) * 4, device);
  assessment.reject_unless(op.heads.dimension <= kWidestRopeHead, "needs a head dimension of at most ",
                           kWidestRopeHead, ", not ", op.heads.dimension);
  assessment.reject_unless(!is_quantized(op.kv_format) || op.heads.dimension % 4 == 0,
                           "needs a head dimension that is a multiple of 4 to quantise, not ",
                           op.heads.dimension);
  assessment.shared_memory_bytes = rope_shared_bytes(op);
  return assessment;
}

Assessment assess_add_norm(const AddNormOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_one_pass(tokens * op.hidden * 12, device);
  assessment.reject_unless(op.hidden % 8 == 0, "needs a width that is a multiple of 8, not ", op.hidden);
  constexpr int64_t kSumBytes = 1024;  // the warps' sums, padded
  const int64_t widest = (device.shared_memory_per_block - kSumBytes) / norm_shared_bytes({.hidden = 1});
  assessment.reject_unless(op.hidden <= widest, "needs a norm's width to be at most ", widest, ", not ",
                           op.hidden);
  if (op.hidden <= widest) assessment.shared_memory_bytes = norm_shared_bytes(op) + kSumBytes;
  return assessment;
}

void add_rowwise_kernels(Catalogue& catalogue) {
  catalogue.add<EmbeddingOp>(
      {"cuda_embedding", Backend::kCuda, {}, assess_embedding, NYBBLE_LAUNCHER(launch_embedding)});
  catalogue.add<AddNormOp>(
      {"cuda_add_norm", Backend::kCuda, {}, assess_add_norm, NYBBLE_LAUNCHER(launch_add_norm)});
  catalogue.add<JoinOp>({"cuda_join", Backend::kCuda, {}, assess_join, NYBBLE_LAUNCHER(launch_join)});
  catalogue.add<RopeOp>({"cuda_rope", Backend::kCuda, {}, assess_rope, NYBBLE_LAUNCHER(launch_rope)});
}

}  // namespace nybble::cuda
