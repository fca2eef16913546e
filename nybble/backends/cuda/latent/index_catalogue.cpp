#include "nybble/backends/cuda/catalogue.h"
#include "nybble/backends/cuda/latent/index_launchers.h"

namespace nybble::cuda {
namespace {

void require_index_keys(const LatentShape& shape, Assessment& assessment) {
  assessment.reject_unless(shape.rotated == kStoredRotated, "needs ", kStoredRotated,
                           " rotated elements, not ", shape.rotated);
  assessment.reject_unless(!shape.indexed() || shape.index_dimension == kIndexDimension,
                           "needs index keys of ", kIndexDimension, ", not ", shape.index_dimension);
}

Assessment assess_store(const LatentStoreOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr double kLatencyMicroseconds = 2;
  Assessment assessment = assess_one_pass(op.bytes(tokens), device);
  assessment.microseconds += kLatencyMicroseconds;
  assessment.reject_unless(op.shape.dimension == kStoredDimension, "needs rows of ", kStoredDimension,
                           ", not ", op.shape.dimension);
  require_index_keys(op.shape, assessment);
  return assessment;
}

// The planner knows no positions. It takes each token to see half of the longest context.
Assessment assess_select(const SelectEntriesOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr double kLatencyMicroseconds = 7;
  constexpr double kShareOfPeak = 0.45;
  const int entries = op.shape.visible_entries(op.max_context / 2);
  const double flops = 2.0 * static_cast<double>(tokens) * entries * op.heads * op.shape.index_dimension;
  const double bytes = static_cast<double>(entries) * op.shape.index_row().bytes();
  Assessment assessment{
      .microseconds = kLatencyMicroseconds + roofline_microseconds(device, bytes, flops / kShareOfPeak),
      .shared_memory_bytes = kSelectSharedBytes,
      .workspace_bytes = EntryShares::workspace_bytes(op, tokens, device.processors),
      .precision =
          device.has(Feature::kBFloat16Mma) ? "bf16 x bf16" : "bf16 x bf16 without tensor cores (slow)"};
  require_index_keys(op.shape, assessment);
  assessment.reject_unless(op.heads % kIndexHeadsAtOnce == 0 && op.heads <= kMostIndexHeads,
                           "needs index heads in a multiple of ", kIndexHeadsAtOnce, ", up to ",
                           kMostIndexHeads, ", not ", op.heads);
  assessment.reject_unless(op.top_k <= kGreatestTopK, "needs a top_k of at most ", kGreatestTopK, ", not ",
                           op.top_k);
  return assessment;
}

}  // namespace

void add_latent_index_kernels(Catalogue& catalogue) {
  catalogue.add<LatentStoreOp>(
      {"cuda_latent_store", Backend::kCuda, {}, assess_store, NYBBLE_LAUNCHER(launch_latent_store)});
  catalogue.add<SelectEntriesOp>(
      {"cuda_select_entries", Backend::kCuda, {}, assess_select, NYBBLE_LAUNCHER(launch_select_entries)});
}

}  // namespace nybble::cuda
