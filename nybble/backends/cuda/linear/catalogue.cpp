#include "nybble/backends/cuda/catalogue.h"

#include "nybble/backends/cuda/fp8/launchers.h"
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/product/cost.h"
#include "nybble/backends/cuda/product/gates.h"
#include "nybble/backends/cuda/tcgen05/launchers.h"

namespace nybble::cuda {
namespace {

// All the strips of a block meet the same input.
void assess_groups(const LinearOp& op, int block_strips, Assessment& assessment) {
  constexpr int64_t kMostGroups = 1024;
  const int rows = block_strips * kStripRows;
  assessment.reject_unless(op.groups == 1 || op.group_rows() % rows == 0, "needs groups of a multiple of ",
                           rows, " rows, not ", op.group_rows());
  assessment.reject_unless(op.groups <= kMostGroups, "takes at most ", kMostGroups, " groups, not ",
                           op.groups);
}

template <int kTokens>
Assessment assess_strip(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  const int64_t blocks = StripGeometry::of(op.weight).strips * ceil_div(tokens, kTokens);
  const int warps = linear_strip_warps(op.weight, blocks, kTokens, device);
  const double crowding = kTokens > 1 && tokens > kTokens ? 1.4 : 1;  // as measured past one tile of tokens
  Assessment assessment{
      .microseconds = strip_product_microseconds(op.weight, crowding * static_cast<double>(blocks),
                                                 static_cast<double>(op.weight.bytes_per_expert()), device),
      .shared_memory_bytes = int64_t{warps} * linear_ring_stride(op.weight, warps, kTokens)};
  assess_product(op.weight, ProductKind::kStrip, device, assessment);
  assess_groups(op, 1, assessment);
  return assessment;
}

template <int kTokens>
Assessment assess_bundle(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  const BundleShape shape = BundleShape::of(op.weight, group_strips(op), tokens, kTokens, device);
  Assessment assessment{.microseconds = bundle_product_microseconds(op.weight, shape, kTokens, device),
                        .shared_memory_bytes = shape.shared_bytes()};
  // The estimate was fitted up to 64 tokens. At 128 the kernel gained nothing.
  if (tokens > 64) assessment.microseconds *= 2;
  assess_product(op.weight, ProductKind::kPipelined, device, assessment);
  assess_groups(op, 1, assessment);
  return assessment;
}

template <int kTokens>
Assessment assess_tiled(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment{
      .microseconds =
          tiled_product_microseconds(op.weight, kTokens, static_cast<double>(ceil_div(tokens, kTokens)),
                                     static_cast<double>(op.weight.bytes_per_expert()), device),
      .shared_memory_bytes = Tiling::of(op.weight.format, kTokens).shared_bytes(staged_format(op.weight))};
  assess_product(op.weight, ProductKind::kTiled, device, assessment);
  assess_groups(op, Tiling::of(op.weight.format, kTokens).strips(), assessment);
  return assessment;
}

double input_values(const LinearOp& op, int64_t tokens) {
  return static_cast<double>(tokens * op.input_columns());
}

template <int kTokens>
double quantized_microseconds(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  return quantized_product_microseconds(op.weight, kTokens, static_cast<double>(ceil_div(tokens, kTokens)),
                                        static_cast<double>(op.weight.bytes_per_expert()), device);
}

template <int kTokens>
Assessment assess_native(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  WorkspaceParts parts{};
  [[maybe_unused]] const NativeRows input(op.weight, op.groups * tokens, parts);
  const Tiling tiling = Tiling::native(op.weight.format, kTokens);
  Assessment assessment{.microseconds = quantizer_microseconds(input_values(op, tokens), device) +
                                        quantized_microseconds<kTokens>(op, tokens, device),
                        .shared_memory_bytes = tiling.shared_bytes(op.weight.format),
                        .workspace_bytes = parts.bytes};
  assess_product(op.weight, ProductKind::kNative, device, assessment);
  assess_groups(op, tiling.strips(), assessment);
  return assessment;
}

Assessment assess_tcgen05(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  WorkspaceParts parts{};
  Tcgen05Product::take_dense(parts, op.weight, tokens, op.groups, device);
  Assessment assessment{
      .microseconds = static_cast<double>(op.groups) * kLaunchMicroseconds +
                      quantizer_microseconds(input_values(op, tokens), device) +
                      tcgen05_product_microseconds(op.weight, static_cast<double>(tokens),
                                                   static_cast<double>(ceil_div(tokens, kTcgen05Tile)),
                                                   static_cast<double>(op.weight.bytes_per_expert()), device),
      .shared_memory_bytes = kTcgen05SharedBytes,
      .workspace_bytes = parts.bytes};
  assess_product(op.weight, ProductKind::kTcgen05, device, assessment);
  assess_groups(op, kScaleTileRows / kStripRows, assessment);
  return assessment;
}

// All but the product's time and shared memory.
Assessment assess_fp8_input(const LinearOp& op, int64_t tokens, ProductKind kind,
                            const DeviceDescription& device) {
  constexpr double kQuantizerSlowdown = 3;  // as measured: a warp reads a whole row, twice
  WorkspaceParts parts{};
  Fp8Rows::take(parts, op.groups * tokens, op.weight.columns);
  Assessment assessment{
      .microseconds = kQuantizerSlowdown * quantizer_microseconds(input_values(op, tokens), device),
      .workspace_bytes = parts.bytes};
  assess_product(op.weight, kind, device, assessment);
  assessment.reject_unless(op.weight.format == WeightFormat::kFp8, "takes fp8 weights");
  return assessment;
}

template <int kTokens>
Assessment assess_tiled_fp8(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  const Tiling tiling = Tiling::fp8(WeightFormat::kFp8, kTokens);
  Assessment assessment = assess_fp8_input(op, tokens, ProductKind::kTiledFp8, device);
  assessment.microseconds += quantized_microseconds<kTokens>(op, tokens, device);
  assessment.shared_memory_bytes = tiling.shared_bytes(WeightFormat::kFp8);
  assess_groups(op, tiling.strips(), assessment);
  return assessment;
}

Assessment assess_fp8(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_fp8_input(op, tokens, ProductKind::kPipelinedFp8, device);
  assessment.microseconds += plan_dense_pipeline(op.weight, true, tokens, device).microseconds;
  assessment.shared_memory_bytes = PipelineShape{WeightFormat::kFp8, true}.shared_bytes();
  assess_groups(op, kItemStrips, assessment);
  return assessment;
}

Assessment assess_pipelined(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment{.microseconds = plan_dense_pipeline(op.weight, false, tokens, device).microseconds,
                        .shared_memory_bytes = PipelineShape{op.weight.format}.shared_bytes()};
  assess_product(op.weight, ProductKind::kPipelined, device, assessment);
  assess_groups(op, kItemStrips, assessment);
  return assessment;
}

Assessment assess_boxed(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  const auto [shape, microseconds] = plan_boxes(op.weight, tokens, device);
  Assessment assessment{
      .microseconds = microseconds,
      .shared_memory_bytes =
          kBoxedStaticBytes + shape.stages * BoxedShape::stage_bytes(op.weight.format, shape.tile_tokens)};
  assess_product(op.weight, ProductKind::kPipelined, device, assessment);
  const bool takes_weight = op.weight.format != WeightFormat::kFp8 && !op.weight.gated;
  assessment.reject_unless(takes_weight, "takes neither fp8 nor gated weights");
  if (!takes_weight) return without_estimate(assessment);
  assess_groups(op, kBoxStrips, assessment);
  return assessment;
}

Assessment assess_split(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = assess_pipelined(op, tokens, device);
  assessment.microseconds = plan_split_pipeline(op.weight, tokens, device).microseconds;
  assessment.workspace_bytes = split_workspace_bytes(op.weight, tokens);
  return assessment;
}

Assessment assess_norm_strip(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr double kMicrosecondsPerColumn = 1e-4;      // of each block's own pass over the row
  const int64_t free_columns = tokens == 1 ? 256 : 0;  // whose pass the first weights' latency covers
  const NormStripShape shape = NormStripShape::of(op, tokens, device);
  Assessment assessment = assess_strip<1>(op, tokens, device);
  assessment.microseconds += static_cast<double>(ceil_div(shape.blocks, device.processors) *
                                                 std::max<int64_t>(0, op.weight.columns - free_columns)) *
                             kMicrosecondsPerColumn;
  assessment.shared_memory_bytes = shape.shared_bytes;
  assessment.reject_unless(op.norm.has_value(), "takes only a product that follows a norm");
  if (op.norm) add_needs(assess_add_norm(*op.norm, tokens, device), assessment);
  return assessment;
}

template <bool kNorms>
Assessment assess_spread(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr int kMostTokens = 64;
  constexpr double kPassMicroseconds = 0.35;  // of a block's threads over the norm's rows
  Assessment assessment;
  assess_product(op.weight, ProductKind::kPipelined, device, assessment);
  assessment.reject_unless(op.groups == 1, "takes no groups");
  assessment.reject_unless(!kNorms || op.norm.has_value(), "takes only a product that follows a norm");
  assessment.reject_unless(tokens <= kMostTokens, "takes at most ", kMostTokens, " tokens");
  if (op.groups > 1 || tokens > kMostTokens) return without_estimate(assessment);
  const SpreadLinearShape shape = SpreadLinearShape::of(op, static_cast<int>(tokens), kNorms, device);
  const bool fits = shape.block.strips * shape.block.tokens <= kMostSpreadResults &&
                    shape.blocks * shape.token_tiles <= device.processors;
  assessment.reject_unless(fits, "has too few multiprocessors for so many rows and tokens");
  if (!fits) return without_estimate(assessment);
  assessment.microseconds = spread_product_microseconds(
      op.weight, shape.block, static_cast<double>(op.weight.bytes_per_expert()), device);
  assessment.shared_memory_bytes = kSpreadStaticBytes + shape.shared_bytes;
  if (!kNorms || !op.norm) return assessment;
  const int loading_warps = takes_a_processor_each(shape.blocks, device) ? kSpreadWarps : kSpreadWarps - 1;
  const int token_threads = 32 * std::min(loading_warps / shape.block.tokens, kSpreadMultipliers);
  assessment.microseconds +=
      kPassMicroseconds * static_cast<double>(ceil_div(op.weight.columns / 8, token_threads) - 1);
  add_needs(assess_add_norm(*op.norm, tokens, device), assessment);
  return assessment;
}

// The other kernels launch the norm, and then their product.
template <auto kAssess>
Assessment assess_after_norm(const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
  Assessment assessment = kAssess(op, tokens, device);
  if (op.norm) add_earlier_launch(assess_add_norm(*op.norm, tokens, device), assessment);
  return assessment;
}

#ifdef NYBBLE_HAS_CUDA
template <auto kLaunch>
void launch_after_norm(const LinearOp& op, const LinearOp::Arguments& arguments,
                       const LaunchContext& context) {
  if (op.norm) launch_add_norm(*op.norm, arguments.norm, context);
  kLaunch(op, arguments, context);
}
#endif

}  // namespace

void add_linear_kernels(Catalogue& catalogue) {
  const auto add = [&](std::string_view name, auto assess, decltype(Kernel<LinearOp>::launch) launch,
                       const std::vector<Feature>& features = {}) {
    catalogue.add<LinearOp>({name, Backend::kCuda, features, assess, launch});
  };
  add("cuda_linear_strip_1", assess_after_norm<assess_strip<1>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_strip_linear<1>>));
  add("cuda_linear_strip_8", assess_after_norm<assess_strip<8>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_strip_linear<8>>));
  add("cuda_linear_norm_strip", assess_norm_strip, NYBBLE_LAUNCHER(launch_norm_strip_linear));
  add("cuda_linear_tiled_16", assess_after_norm<assess_tiled<16>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_tiled_linear<16>>));
  add("cuda_linear_tiled_64", assess_after_norm<assess_tiled<64>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_tiled_linear<64>>));
  // Compiled only from sm_90 on, where they fill their rings while the kernel before them runs.
  const std::vector<Feature> overlapping = {Feature::kDependentLaunch};
  add("cuda_linear_bundle_16", assess_after_norm<assess_bundle<16>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_bundle_linear<16>>), overlapping);
  add("cuda_linear_bundle_32", assess_after_norm<assess_bundle<32>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_bundle_linear<32>>), overlapping);
  const std::vector<Feature> hopper = {Feature::kWarpgroupMma};
  add("cuda_linear_spread", assess_after_norm<assess_spread<false>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_spread_linear<false>>), hopper);
  add("cuda_linear_norm_spread", assess_spread<true>, NYBBLE_LAUNCHER(launch_spread_linear<true>), hopper);
  add("cuda_linear_pipelined", assess_after_norm<assess_pipelined>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_pipelined_linear>), hopper);
  add("cuda_linear_boxed", assess_after_norm<assess_boxed>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_boxed_linear>), hopper);
  add("cuda_linear_split", assess_after_norm<assess_split>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_split_linear>), hopper);
  add("cuda_linear_pipelined_fp8", assess_after_norm<assess_fp8>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_fp8_linear>), hopper);
  const std::vector<Feature> native = {Feature::kBlockScaledMma};
  add("cuda_linear_native_16", assess_after_norm<assess_native<16>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_native_linear<16>>), native);
  add("cuda_linear_native_64", assess_after_norm<assess_native<64>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_native_linear<64>>), native);
  const std::vector<Feature> fp8 = {Feature::kFp8Mma};
  add("cuda_linear_tiled_fp8_16", assess_after_norm<assess_tiled_fp8<16>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_tiled_fp8_linear<16>>), fp8);
  add("cuda_linear_tiled_fp8_64", assess_after_norm<assess_tiled_fp8<64>>,
      NYBBLE_LAUNCHER(launch_after_norm<launch_tiled_fp8_linear<64>>), fp8);
  add("cuda_linear_tcgen05", assess_after_norm<assess_tcgen05>,
      NYBBLE_TCGEN05_LAUNCHER(launch_after_norm<launch_tcgen05_linear>), {Feature::kTensorMemoryMma});
}

}  // namespace nybble::cuda
