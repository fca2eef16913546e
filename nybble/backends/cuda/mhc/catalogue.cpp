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

Assessment assess_projection(const MhcShape& shape, int64_t bytes, int widest,
                             const DeviceDescription& device) {
  Assessment assessment = assess_streams(shape, bytes, device);
  assessment.precision = "bf16 x 16 bits of the projection, float32 sums";
  assessment.reject_unless(shape.hidden <= widest, "takes a hidden size of at most ", widest, ", not ",
                           shape.hidden);
  return assessment;
}

template <class Op>
Assessment assess_cluster(const Op& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_projection(op.shape, op.bytes(tokens),
                                            kWideClusterBlocks * kMostClusterWarps * kWarpColumns, device);
  assessment.shared_memory_bytes = cluster_shared_bytes<Op>(op.shape.hidden);
  return assessment;
}

template <class Op>
Assessment assess_split(const Op& op, int64_t tokens, const DeviceDescription& device) {
  const int64_t second_reading = op.shape.bytes(tokens, kMhcStreams, 0);
  Assessment assessment =
      assess_projection(op.shape, op.bytes(tokens) + second_reading, kWidestSplit, device);
  assessment.microseconds += kLaunchMicroseconds;
  assessment.shared_memory_bytes = kSliceWarps * kWarpSharedBytes<Op>;
  assessment.workspace_bytes =
      ceil_div(tokens, kTileTokens) * slices(op.shape.hidden) * int64_t{sizeof(TileSums)};
  return assessment;
}

Assessment assess_post(const MhcPostOp& op, int64_t tokens, const DeviceDescription& device) {
  return assess_streams(op.shape, op.bytes(tokens), device);
}

Assessment assess_sinkhorn(const MhcSinkhornOp& op, int64_t tokens, const DeviceDescription& device) {
  return assess_one_pass(op.bytes(tokens), device);
}

template <class Op>
void add_projecting_kernels(Catalogue& catalogue, std::string_view cluster_name,
                            std::string_view split_name) {
  catalogue.add<Op>({cluster_name,
                     Backend::kCuda,
                     {Feature::kBFloat16Mma, Feature::kWideClusters},
                     assess_cluster<Op>,
                     NYBBLE_LAUNCHER(launch_cluster<Op>)});
  catalogue.add<Op>({split_name,
                     Backend::kCuda,
                     {Feature::kBFloat16Mma},
                     assess_split<Op>,
                     NYBBLE_LAUNCHER(launch_split<Op>)});
}

}  // namespace

void add_mhc_kernels(Catalogue& catalogue) {
  add_projecting_kernels<MhcPostPreOp>(catalogue, "cuda_mhc_post_pre_cluster", "cuda_mhc_post_pre_split");
  add_projecting_kernels<MhcPreOp>(catalogue, "cuda_mhc_pre_cluster", "cuda_mhc_pre_split");
  add_projecting_kernels<MhcHeadOp>(catalogue, "cuda_mhc_head_cluster", "cuda_mhc_head_split");
  catalogue.add<MhcPostOp>({"cuda_mhc_post", Backend::kCuda, {}, assess_post, NYBBLE_LAUNCHER(launch_post)});
  catalogue.add<MhcSinkhornOp>(
      {"cuda_mhc_sinkhorn", Backend::kCuda, {}, assess_sinkhorn, NYBBLE_LAUNCHER(launch_sinkhorn)});
}

}  // namespace nybble::cuda
