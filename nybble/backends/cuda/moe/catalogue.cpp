#include "nybble/backends/cuda/catalogue.h"

#include <bit>
#include <cmath>

#include "nybble/backends/cuda/moe/launchers.h"
#include "nybble/backends/cuda/moe/streamed_shape.h"
#include "nybble/backends/cuda/pipeline/launchers.h"
#include "nybble/backends/cuda/product/cost.h"
#include "nybble/backends/cuda/product/gates.h"

namespace nybble::cuda {
namespace {

Assessment assess_common(const MoeOp& op, ProductKind kind, const DeviceDescription& device) {
  Assessment assessment;
  assess_product(op.down, kind, device, assessment);
  assess_product(op.gate_up, kind, device, assessment);
  const int64_t experts = std::max(op.experts(), op.router_experts());
  assessment.reject_unless(experts <= kMostExperts, "takes at most ", kMostExperts, " experts, not ",
                           experts);
  assessment.reject_unless(op.slots() <= kMostTopK, "takes at most top-", kMostTopK, ", not top-", op.slots(),
                           op.shared_expert ? " with the shared expert" : "");
  return assessment;
}

Assessment assess_direct(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_common(op, ProductKind::kStrip, device);
  assessment.reject_unless(op.slots() <= kMostStripWarps, "has a warp for each of at most ", kMostStripWarps,
                           " chosen experts, not ", op.slots());
  const int64_t assignments = tokens * op.slots();
  const double filled = static_cast<double>(tokens) * op.expected_slots();
  for (const WeightShape& shape : {op.gate_up, op.down}) {
    assessment.microseconds +=
        strip_product_microseconds(shape, filled * StripGeometry::of(shape).strips,
                                   filled * static_cast<double>(shape.bytes_per_expert()), device);
  }
  const int gate_up_warps = direct_gate_up_warps(op, tokens, device);
  assessment.shared_memory_bytes =
      std::max(gate_up_warps * strip_ring_bytes(staged_format(op.gate_up), 1),
               op.slots() * direct_down_parts(op, device) * strip_ring_bytes(staged_format(op.down), 1) +
                   kDirectRoutingBytes);
  assessment.workspace_bytes = assignments * op.width() * 2;
  return assessment;
}

// The mean number of tiles that an expert's tokens fill, taking their count as normally distributed.
double expected_tiles_per_expert(const MoeOp& op, int64_t tokens, int tile_tokens) {
  const double share = op.expected_slots() / static_cast<double>(op.experts());
  const double mean = static_cast<double>(tokens) * share;
  const double deviation = std::sqrt(mean * (1 - share)) + 1e-3;
  if (deviation > tile_tokens) return mean / tile_tokens + 0.5;
  double tiles = op.expected_experts(tokens) / static_cast<double>(op.experts());
  for (int full = tile_tokens; full < mean + 4 * deviation; full += tile_tokens) {
    tiles += 0.5 * std::erfc((full + 0.5 - mean) / (deviation * std::sqrt(2.0)));
  }
  return tiles;
}

Assessment assess_spread(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr int kMostTokens = 4;
  Assessment assessment = assess_common(op, ProductKind::kPipelined, device);
  assessment.reject_unless(tokens <= kMostTokens, "takes at most ", kMostTokens, " tokens");
  if (tokens > kMostTokens) return without_estimate(assessment);
  const SpreadMoeShape shape = SpreadMoeShape::of(op, static_cast<int>(tokens), device);
  // The down product has a lane for each slot of each row, in runs of a power of two.
  const int64_t down_lanes = shape.outputs * tokens * kStripRows * std::bit_ceil<unsigned>(op.slots());
  const bool fits = shape.gate_up.strips <= kMostSpreadResults && down_lanes <= kSpreadThreads;
  assessment.reject_unless(fits, "has too few multiprocessors for so many rows and tokens");
  if (!fits) return without_estimate(assessment);
  for (const auto& [weight, spread] : {std::pair{op.gate_up, shape.gate_up}, {op.down, shape.down}}) {
    const double bytes = op.expected_experts(tokens) * static_cast<double>(weight.bytes_per_expert());
    assessment.microseconds += spread_product_microseconds(weight, spread, bytes, device);
    assessment.shared_memory_bytes = std::max<int64_t>(assessment.shared_memory_bytes, spread.shared_bytes);
  }
  // The down product routes only after the gated one has, and so slow a routing outlasts that one's weights.
  constexpr double kRereadMicroseconds = 0.32;
  if (routes_slowly(op)) assessment.microseconds += kRereadMicroseconds * op.slots();
  assessment.workspace_bytes = tokens * op.slots() * op.width() * 2;
  return assessment;
}

Assessment assess_streamed(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_common(op, ProductKind::kPipelined, device);
  assessment.reject_unless(tokens <= kMostStreamedTokens, "takes at most ", kMostStreamedTokens, " tokens");
  if (tokens > kMostStreamedTokens) return without_estimate(assessment);
  const double token_tiles =
      static_cast<double>(op.experts()) * expected_tiles_per_expert(op, tokens, kStreamedTileTokens);
  assessment.microseconds = kLaunchMicroseconds;  // the combine
  for (const WeightShape& weight : {op.gate_up, op.down}) {
    const StreamedShape shape = StreamedShape::of(op, weight, tokens, device);
    const int strips = StripGeometry::of(weight).strips;
    const double bytes = op.expected_experts(tokens) * static_cast<double>(weight.bytes_per_expert());
    assessment.microseconds += streamed_product_microseconds(weight, token_tiles * strips, bytes, device);
    assessment.shared_memory_bytes =
        std::max<int64_t>(assessment.shared_memory_bytes, kStreamedStaticBytes + shape.shared_bytes);
    assessment.reject_unless(int64_t{shape.routing.most_tiles} * strips < kMostStreamedStrips,
                             "takes fewer than ", kMostStreamedStrips, " strips in all");
  }
  assessment.workspace_bytes = GroupedWorkspace(op, tokens, kStreamedTileTokens, nullptr).bytes;
  return assessment;
}

template <int kTokens>
Assessment assess_grouped(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_common(op, ProductKind::kTiled, device);
  const double token_tiles =
      static_cast<double>(op.experts()) * expected_tiles_per_expert(op, tokens, kTokens);
  assessment.microseconds = 2 * kLaunchMicroseconds;  // routing and combine
  for (const WeightShape& shape : {op.gate_up, op.down}) {
    const double bytes = op.expected_experts(tokens) * static_cast<double>(shape.bytes_per_expert());
    assessment.microseconds += tiled_product_microseconds(shape, kTokens, token_tiles, bytes, device);
    assessment.shared_memory_bytes = std::max<int64_t>(
        assessment.shared_memory_bytes, Tiling::of(shape.format, kTokens).shared_bytes(staged_format(shape)));
  }
  assessment.workspace_bytes = GroupedWorkspace(op, tokens, kTokens, nullptr).bytes;
  return assessment;
}

// Routing, combine and both quantisers.
double around_quantized_products(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  return 2 * kLaunchMicroseconds + quantizer_microseconds(static_cast<double>(tokens * op.hidden()), device) +
         quantizer_microseconds(static_cast<double>(2 * tokens * op.slots() * op.width()), device);
}

// All but the workspace, for tiled products on quantised input.
template <int kTokens>
Assessment assess_quantized(const MoeOp& op, int64_t tokens, ProductKind kind,
                            const DeviceDescription& device) {
  Assessment assessment = assess_common(op, kind, device);
  const double token_tiles =
      static_cast<double>(op.experts()) * expected_tiles_per_expert(op, tokens, kTokens);
  assessment.microseconds = around_quantized_products(op, tokens, device);
  for (const WeightShape& shape : {op.gate_up, op.down}) {
    const double bytes = op.expected_experts(tokens) * static_cast<double>(shape.bytes_per_expert());
    assessment.microseconds += quantized_product_microseconds(shape, kTokens, token_tiles, bytes, device);
    const Tiling tiling =
        (kind == ProductKind::kNative ? Tiling::native : Tiling::fp8)(shape.format, kTokens);
    assessment.shared_memory_bytes =
        std::max<int64_t>(assessment.shared_memory_bytes, tiling.shared_bytes(shape.format));
  }
  return assessment;
}

template <int kTokens>
Assessment assess_native(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_quantized<kTokens>(op, tokens, ProductKind::kNative, device);
  assessment.workspace_bytes = BlockScaledWorkspace(op, tokens, kTokens, nullptr).parts.bytes;
  return assessment;
}

void assess_fp8_weights(const MoeOp& op, Assessment& assessment) {
  const WeightFormat format = op.gate_up.format;
  assessment.reject_unless(format == WeightFormat::kMxfp4 || format == WeightFormat::kFp8,
                           "takes mxfp4 or fp8 weights");
}

template <int kTokens>
Assessment assess_grouped_fp8(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_quantized<kTokens>(op, tokens, ProductKind::kTiledFp8, device);
  assess_fp8_weights(op, assessment);
  assessment.workspace_bytes = Fp8Workspace(op, tokens, kTokens, nullptr).parts.bytes;
  return assessment;
}

Assessment assess_tcgen05(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_common(op, ProductKind::kTcgen05, device);
  const double rows = static_cast<double>(tokens) * op.expected_slots();
  const double token_tiles =
      static_cast<double>(op.experts()) * expected_tiles_per_expert(op, tokens, kTcgen05Tile);
  // With the groups' description, and the gathering of their rows.
  assessment.microseconds = around_quantized_products(op, tokens, device) + 2 * kLaunchMicroseconds +
                            roofline_microseconds(device, rows * static_cast<double>(op.hidden()), 0);
  for (const WeightShape& shape : {op.gate_up, op.down}) {
    const double bytes = op.expected_experts(tokens) * static_cast<double>(shape.bytes_per_expert());
    assessment.microseconds += tcgen05_product_microseconds(shape, rows, token_tiles, bytes, device);
  }
  assessment.shared_memory_bytes = kTcgen05SharedBytes;
  assessment.workspace_bytes = Tcgen05Workspace(op, tokens, device, nullptr).parts.bytes;
  return assessment;
}

template <bool kFp8>
Assessment assess_pipelined(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment =
      assess_common(op, kFp8 ? ProductKind::kPipelinedFp8 : ProductKind::kPipelined, device);
  if (kFp8) assess_fp8_weights(op, assessment);
  assessment.reject_unless(op.gate_up.format == op.down.format,
                           "needs the gate, up and down weights in one format");
  const double token_tiles =
      static_cast<double>(op.experts()) * expected_tiles_per_expert(op, tokens, kItemTokens);
  const double mean_tokens = static_cast<double>(tokens) * op.expected_slots() / token_tiles;
  // Routing, combine and any quantiser, less the launch that the two products share.
  assessment.microseconds = (kFp8 ? 2 : 1) * kLaunchMicroseconds;
  for (const WeightShape& shape : {op.gate_up, op.down}) {
    const double bytes = op.expected_experts(tokens) * static_cast<double>(shape.bytes_per_expert());
    assessment.microseconds += pipeline_microseconds(shape, kFp8, mean_tokens, token_tiles, bytes, device);
  }
  assessment.shared_memory_bytes = PipelineShape{op.gate_up.format, kFp8}.shared_bytes();
  assessment.workspace_bytes = GroupedWorkspace(op, tokens, kItemTokens, nullptr).bytes;
  return assessment;
}

}  // namespace

void add_moe_kernels(Catalogue& catalogue) {
  const auto add = [&](std::string_view name, auto assess, decltype(Kernel<MoeOp>::launch) launch,
                       const std::vector<Feature>& features = {}) {
    catalogue.add<MoeOp>({name, Backend::kCuda, features, assess, launch});
  };
  add("cuda_moe_direct", assess_direct, NYBBLE_LAUNCHER(launch_direct_moe));
  add("cuda_moe_grouped_8", assess_grouped<8>, NYBBLE_LAUNCHER(launch_grouped_moe<8>));
  add("cuda_moe_grouped_16", assess_grouped<16>, NYBBLE_LAUNCHER(launch_grouped_moe<16>));
  add("cuda_moe_grouped_32", assess_grouped<32>, NYBBLE_LAUNCHER(launch_grouped_moe<32>));
  add("cuda_moe_grouped_64", assess_grouped<64>, NYBBLE_LAUNCHER(launch_grouped_moe<64>));
  const std::vector<Feature> hopper = {Feature::kWarpgroupMma};
  add("cuda_moe_spread", assess_spread, NYBBLE_LAUNCHER(launch_spread_moe), hopper);
  add("cuda_moe_streamed", assess_streamed, NYBBLE_LAUNCHER(launch_streamed_moe), hopper);
  add("cuda_moe_pipelined", assess_pipelined<false>, NYBBLE_LAUNCHER(launch_pipelined_moe<false>), hopper);
  add("cuda_moe_pipelined_fp8", assess_pipelined<true>, NYBBLE_LAUNCHER(launch_pipelined_moe<true>), hopper);
  const std::vector<Feature> native = {Feature::kBlockScaledMma};
  add("cuda_moe_native_16", assess_native<16>, NYBBLE_LAUNCHER(launch_native_moe<16>), native);
  add("cuda_moe_native_64", assess_native<64>, NYBBLE_LAUNCHER(launch_native_moe<64>), native);
  const std::vector<Feature> fp8 = {Feature::kFp8Mma};
  add("cuda_moe_grouped_fp8_16", assess_grouped_fp8<16>, NYBBLE_LAUNCHER(launch_grouped_fp8_moe<16>), fp8);
  add("cuda_moe_grouped_fp8_64", assess_grouped_fp8<64>, NYBBLE_LAUNCHER(launch_grouped_fp8_moe<64>), fp8);
  add("cuda_moe_tcgen05", assess_tcgen05, NYBBLE_TCGEN05_LAUNCHER(launch_tcgen05_moe),
      {Feature::kTensorMemoryMma});
}

}  // namespace nybble::cuda
