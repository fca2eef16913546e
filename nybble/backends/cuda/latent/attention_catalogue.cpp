#include "nybble/backends/cuda/catalogue.h"
#include "nybble/backends/cuda/latent/attention_launchers.h"

namespace nybble::cuda {
namespace {

// The planner does not know the context's length, so the kernels are compared at a typical one.
constexpr int kTypicalPosition = 8191;

// The two times are an H100's, for a block with all that shares its multiprocessor.
struct BlockCost {
  LatentTile tile;
  int blocks_per_processor;
  double fixed_microseconds;
  double round_microseconds;
};

Assessment assess_blocks(const LatentAttentionOp& op, int64_t tokens, int splits, BlockCost cost,
                         const DeviceDescription& device) {
  const int64_t waves =
      ceil_div(cost.tile.count(op, tokens) * splits, cost.blocks_per_processor * device.processors);
  const int rounds = ceil_div(op.rows_taken(kTypicalPosition), cost.tile.rows * splits);
  Assessment assessment{.microseconds = static_cast<double>(waves) *
                                        (cost.fixed_microseconds + rounds * cost.round_microseconds),
                        .precision = device.has(Feature::kBFloat16Mma)
                                         ? "bf16 x bf16, float32 softmax"
                                         : "bf16 x bf16 without tensor cores (slow), float32 softmax"};
  assessment.reject_unless(op.shape.dimension == kLatentColumns && op.shape.rotated == kLatentPartColumns,
                           "needs rows of ", kLatentColumns, " with ", kLatentPartColumns, " rotated, not ",
                           op.shape.dimension, " with ", op.shape.rotated);
  assessment.reject_unless(op.heads % kLatentWarpTile.heads == 0, "needs a multiple of ",
                           kLatentWarpTile.heads, " heads, not ", op.heads);
  return assessment;
}

Assessment assess_warps(const LatentAttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr BlockCost kAlone{kLatentWarpTile, 1, 3, 1.4};
  constexpr BlockCost kInPairs{kLatentWarpTile, 2, 5.5, 2};
  constexpr double kMergeMicroseconds = 2;
  const int splits = latent_splits(op, tokens, device);
  Assessment assessment = assess_blocks(
      op, tokens, splits, kLatentWarpTile.count(op, tokens) <= device.processors ? kAlone : kInPairs, device);
  if (splits > 1) assessment.microseconds += kMergeMicroseconds;
  assessment.shared_memory_bytes = latent_warps_shared_bytes(op.shape.format);
  assessment.workspace_bytes = latent_workspace_bytes(device);
  return assessment;
}

Assessment assess_warpgroups(const LatentAttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr double kStartMicroseconds = 3;
  Assessment assessment = assess_blocks(op, tokens, 1, {kLatentWarpgroupTile, 1, 4, 2.4}, device);
  assessment.microseconds += kStartMicroseconds;
  assessment.shared_memory_bytes = kLatentWarpgroupsSharedBytes;
  return assessment;
}

}  // namespace

void add_latent_attention_kernels(Catalogue& catalogue) {
  catalogue.add<LatentAttentionOp>({"cuda_latent_attention_warps",
                                    Backend::kCuda,
                                    {},
                                    assess_warps,
                                    NYBBLE_LAUNCHER(launch_latent_attention_warps)});
  catalogue.add<LatentAttentionOp>({"cuda_latent_attention_warpgroups",
                                    Backend::kCuda,
                                    {Feature::kWarpgroupMma},
                                    assess_warpgroups,
                                    NYBBLE_LAUNCHER(launch_latent_attention_warpgroups)});
}

}  // namespace nybble::cuda
