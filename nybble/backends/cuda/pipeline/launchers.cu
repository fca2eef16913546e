// Describes products to the pipeline's kernel, and launches it.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/pipeline/state.cuh"
#include "nybble/backends/cuda/tensor_map.h"

namespace nybble::cuda {
namespace {

using namespace pipeline;

// Reads `fp8_input`, if there is one, in place of the product's own.
Product describe(const PipelineProduct& product, const std::byte* fp8_input = nullptr) {
  const PipelineShape shape{product.weight.shape.format, fp8_input != nullptr};
  const WeightView weight = WeightView::of(product.weight, product.input.dtype);
  const int row_bytes = weight.geometry.columns * (shape.fp8 ? 1 : 2);
  const MatrixView& output = product.output;
  return {.tile_map = map_tiles(product.weight, shape.strip_bytes() / shape.boxes(), kItemStrips),
          .weight = weight,
          .input = shape.fp8 ? fp8_input : static_cast<const std::byte*>(product.input.data),
          .input_stride_bytes = static_cast<uint32_t>(shape.fp8 ? row_bytes : product.input.row_stride * 2),
          .input_row_bytes = row_bytes,
          .group_strips = product.group_strips,
          .output = OutputView::of(output),
          .strip_groups = ceil_div(weight.geometry.strips, kItemStrips),
          .stages = ceil_div(weight.geometry.tiles, shape.stage_tiles()),
          .wide_stores = takes_wide_stores(output)};
}

void launch_pipeline(const PipelineProduct& first, Parameters parameters, const LaunchContext& context) {
  constexpr double kRoutingMicroseconds = 7;  // with the first items' latency
  // With an expert's tokens in one tile, memory is the limit.
  parameters.reads_once = parameters.grouped.tiles != nullptr
                              ? first.output.rows <= first.weight.shape.experts * kItemTokens / 2
                              : parameters.dense.count <= parameters.dense.tile_tokens;
  if (parameters.grouped.takes_most_experts && parameters.reads_once)
    parameters.guessed = GuessedExperts::of(first.weight, kRoutingMicroseconds, *context.device);
  if (parameters.fp8.input != nullptr) {
    if (has_lookup_words(first.weight.shape)) return launch_kernel<LookupTiles>(parameters, context);
    if (parameters.grouped.tiles == nullptr) return launch_kernel<StoredFp8Tiles<true>>(parameters, context);
    return launch_kernel<StoredFp8Tiles<false>>(parameters, context);
  }
  with_expert_tile_type(first.weight, first.input.dtype,
                        [&]<class Tile>(Tile) { launch_kernel<Tile>(parameters, context); });
}

}  // namespace

void launch_dense_pipeline(const PipelineProduct& product, GatedActivation activation, int tile_tokens,
                           const Fp8Buffers& fp8, const LaunchContext& context) {
  launch_pipeline(product,
                  {{describe(product, fp8.input)},
                   activation,
                   {},
                   {static_cast<int>(product.input.rows), tile_tokens, 1},
                   fp8},
                  context);
}

void launch_split_pipeline(PipelineProduct whole, float* partial_sums, int tile_tokens, int parts,
                           const LaunchContext& context) {
  const MatrixView& input = whole.input;
  const int rows = StripGeometry::of(whole.weight.shape).strips * kStripRows;
  whole.output = MatrixView::dense(partial_sums, DType::kFloat32, parts * input.rows, rows);
  Product part = describe(whole);
  part.stages = ceil_div(part.stages, parts);  // what lies past the last column is read as zeros
  part.weight.geometry.gated = false;
  part.weight.geometry.outputs = rows;
  part.weight.row_factors = part.weight.bias = nullptr;
  part.weight.factor = 1;
  launch_pipeline(whole, {{part}, {}, {}, {static_cast<int>(input.rows), tile_tokens, parts}}, context);
}

void launch_grouped_pipeline(PipelineProduct gate_up, PipelineProduct down, GatedActivation activation,
                             const GroupedTokens& tokens, const LaunchContext& context) {
  // One kernel reads both weights, so if either needs the wide MXFP4 tile, both are read through it.
  const DType dtype = gate_up.input.dtype;
  if (has_wide_exponents(gate_up.weight, dtype) || has_wide_exponents(down.weight, dtype)) {
    gate_up.weight.exponents = down.weight.exponents = {0, 254};
  }
  launch_pipeline(gate_up, {{describe(gate_up), describe(down)}, activation, tokens}, context);
}

void launch_fp8_pipeline(const PipelineProduct& gate_up, const PipelineProduct& down,
                         GatedActivation activation, const GroupedTokens& tokens, const Fp8Buffers& fp8,
                         const LaunchContext& context) {
  launch_pipeline(gate_up,
                  {.products = {describe(gate_up, fp8.input), describe(down, fp8.activated)},
                   .activation = activation,
                   .grouped = tokens,
                   .fp8 = fp8},
                  context);
}

}  // namespace nybble::cuda
