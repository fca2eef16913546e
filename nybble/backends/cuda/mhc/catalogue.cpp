#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/mhc/launchers.h"
#include "nybble/backends/cuda/product/cost.h"

namespace nybble::cuda {
namespace {

using namespace mhc;

Assessment assess_streams(const MhcShape& shape, int64_t bytes, const DeviceDescription& device) {
  Assessment assessment = assess_one_pass(bytes, device);
  assessment.reject_unless(shape.dtype == DType::kBFloat16, "takes a bf16 residual, not ",
                           name_of(shape.dtype));
  assessment.reject_unless(shape.hidden % 8 == 0, "needs a hidden size that is a multiple of 8, not ",
                           shape.hidden);
  return assessment;
}

// The GPU's form of Sinkhorn's iteration takes reciprocals of sums that only epsilon keeps within range.
void assess_settings(const MhcSettings& settings, Assessment& assessment) {
  constexpr float kLeastEpsilon = 1e-30F;
  assessment.reject_unless(settings.sinkhorn_epsilon >= kLeastEpsilon,
                           "needs a Sinkhorn epsilon of at least ", kLeastEpsilon, ", not ",
                           settings.sinkhorn_epsilon);
}

template <class Op>
Assessment assess_projection(const Op& op, int64_t bytes, int widest, const DeviceDescription& device) {
  Assessment assessment = assess_streams(op.shape, bytes, device);
  assessment.precision = "bf16 x 16 bits of the projection, float32 sums";
  assessment.reject_unless(op.shape.hidden <= widest, "takes a hidden size of at most ", widest, ", not ",
                           op.shape.hidden);
  if (kMixes<Op> == kMhcMixes) assess_settings(op.settings, assessment);
  return assessment;
}

template <class Op>
Assessment assess_persistent(const Op& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment =
      assess_projection(op, op.bytes(tokens), kWideClusterBlocks * kMostClusterWarps * kWarpColumns, device);
  assessment.shared_memory_bytes = cluster_shared_bytes<Op>(op.shape.hidden);
  return assessment;
}

// It is a little quicker while every tile has a place to itself. After that, each further round starts
// afresh.
template <class Op>
Assessment assess_cluster(const Op& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_persistent(op, tokens, device);
  const int64_t rounds = ceil_div(tokens, cluster_places(device) * kTileTokens);
  assessment.microseconds =
      0.9 * assessment.microseconds + static_cast<double>(rounds - 1) * kLaunchMicroseconds;
  assessment.reject_unless(tokens <= kMostClusterTokens, "takes at most ", kMostClusterTokens, " tokens");
  return assessment;
}

template <class Op>
Assessment assess_split(const Op& op, int64_t tokens, const DeviceDescription& device) {
  const int64_t second_reading = op.shape.bytes(tokens, kMhcStreams, 0);
  Assessment assessment = assess_projection(op, op.bytes(tokens) + second_reading, kWidestSplit, device);
  assessment.microseconds += kLaunchMicroseconds;
  assessment.shared_memory_bytes = slice_shared_bytes<Op>();
  assessment.workspace_bytes =
      ceil_div(tokens, kTileTokens) * slices(op.shape.hidden) * int64_t{sizeof(TileSums)};
  return assessment;
}

Assessment assess_post(const MhcPostOp& op, int64_t tokens, const DeviceDescription& device) {
  return assess_streams(op.shape, op.bytes(tokens), device);
}

Assessment assess_sinkhorn(const MhcSinkhornOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_one_pass(op.bytes(tokens), device);
  assess_settings(op.settings, assessment);
  return assessment;
}

template <class Op>
void add_projecting_kernels(Catalogue& catalogue, std::string_view cluster, std::string_view persistent,
                            std::string_view split) {
  const std::vector<Feature> clusters = {Feature::kWideClusters};
  catalogue.add<Op>(
      {cluster, Backend::kCuda, clusters, assess_cluster<Op>, NYBBLE_LAUNCHER(launch_cluster<Op>)});
  catalogue.add<Op>(
      {persistent, Backend::kCuda, clusters, assess_persistent<Op>, NYBBLE_LAUNCHER(launch_persistent<Op>)});
  catalogue.add<Op>({split, Backend::kCuda, {}, assess_split<Op>, NYBBLE_LAUNCHER(launch_split<Op>)});
}

}  // namespace

void add_mhc_kernels(Catalogue& catalogue) {
  add_projecting_kernels<MhcPostPreOp>(catalogue, "cuda_mhc_post_pre_cluster", "cuda_mhc_post_pre_persistent",
                                       "cuda_mhc_post_pre_split");
  add_projecting_kernels<MhcPreOp>(catalogue, "cuda_mhc_pre_cluster", "cuda_mhc_pre_persistent",
                                   "cuda_mhc_pre_split");
  add_projecting_kernels<MhcHeadOp>(catalogue, "cuda_mhc_head_cluster", "cuda_mhc_head_persistent",
                                    "cuda_mhc_head_split");
  catalogue.add<MhcPostOp>({"cuda_mhc_post", Backend::kCuda, {}, assess_post, NYBBLE_LAUNCHER(launch_post)});
  catalogue.add<MhcSinkhornOp>(
      {"cuda_mhc_sinkhorn", Backend::kCuda, {}, assess_sinkhorn, NYBBLE_LAUNCHER(launch_sinkhorn)});
}

}  // namespace nybble::cuda
