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
Assessment assess_select(const SelectEntriesOp& op, int64_t tokens, int multiplied_heads,
                         double share_of_peak, const DeviceDescription& device) {
  constexpr double kLatencyMicroseconds = 6;
  const int entries = op.shape.visible_entries(op.max_context / 2);
  const double flops =
      2.0 * static_cast<double>(tokens) * entries * multiplied_heads * op.shape.index_dimension;
  const double bytes = static_cast<double>(entries) * op.shape.index_row().bytes();
  Assessment assessment{
      .microseconds = kLatencyMicroseconds + roofline_microseconds(device, bytes, flops / share_of_peak),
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

// The shares were measured on Hopper, at 32,768 entries.
Assessment assess_warps(const SelectEntriesOp& op, int64_t tokens, const DeviceDescription& device) {
  return assess_select(op, tokens, op.heads, 0.33, device);
}

Assessment assess_warpgroups(const SelectEntriesOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_select(op, tokens, kMostIndexHeads, 0.41, device);
  assessment.reject_unless(is_quantized(op.shape.format), "needs mxfp4 keys, not ", name_of(op.shape.format));
  return assessment;
}

}  // namespace

void add_latent_index_kernels(Catalogue& catalogue) {
  catalogue.add<LatentStoreOp>(
      {"cuda_latent_store", Backend::kCuda, {}, assess_store, NYBBLE_LAUNCHER(launch_latent_store)});
  catalogue.add<SelectEntriesOp>({"cuda_select_entries_warps",
                                  Backend::kCuda,
                                  {},
                                  assess_warps,
                                  NYBBLE_LAUNCHER(launch_select_entries_warps)});
  catalogue.add<SelectEntriesOp>({"cuda_select_entries_warpgroups",
                                  Backend::kCuda,
                                  {Feature::kWarpgroupMma},
                                  assess_warpgroups,
                                  NYBBLE_LAUNCHER(launch_select_entries_warpgroups)});
}

}  // namespace nybble::cuda
