#include "nybble/models/blocks/compressed_attention.h"

#include "nybble/models/blocks/cuts.h"
#include "nybble/models/blocks/latent_cache.h"
#include "nybble/ops/add_norm.h"
#include "nybble/ops/linear.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

struct Projection {
  std::string_view module;
  int64_t rows = 0;
  Slice kept = {0, rows};  // by this rank
};

// Projections of one input, with their outputs side by side, so that fusion makes them one product.
Value project(const Scope& scope, std::string_view role, WeightKind kind, Value input,
              const std::vector<Projection>& projections, Precision precision) {
  int64_t width = 0;
  for (const Projection& projection : projections) width += projection.kept.count;
  const Value output = scope.program().add_value(width, precision);
  const MatrixRole use = kind == WeightKind::kRouter ? MatrixRole::kRouter : MatrixRole::kReadsResidual;
  int64_t column = 0;
  for (const auto& [module, rows, kept] : projections) {
    const WeightId weight = scope.projections(kind, {module}, rows, input.columns, use);
    scope.program().body.push_back(
        product(role, input, keep_rows(scope, weight, {kept}), output.slice(column, kept.count)));
    column += kept.count;
  }
  return output;
}

CompressorVectors compressor_vectors(const Scope& compressor, const LatentShape& shape, int size) {
  const TensorShape biases = {shape.ratio, shape.compressor_width(size)};
  return {compressor.program().add_vector((compressor / "ape").bias_if(true, biases)),
          (compressor / "norm").norm(size)};
}

// Like a router's, these weights are published in bf16 and end in a softmax or a choice, so no option
// quantises them.
void project_compressor_inputs(const Scope& module, Value input, const LatentShape& shape,
                               LatentOperands& operands) {
  const int width = shape.compressor_width(shape.dimension);
  std::vector<Projection> projections = {{"compressor.wkv", width}, {"compressor.wgate", width}};
  if (shape.indexed()) {
    const int key_width = shape.compressor_width(shape.index_dimension);
    projections.insert(projections.end(), {{"indexer.compressor.wkv", key_width},
                                           {"indexer.compressor.wgate", key_width},
                                           {"indexer.weights_proj", operands.indexer.heads}});
  }
  const Value all =
      project(module, "compressors", WeightKind::kRouter, input, projections, Precision::kFloat32);
  operands.compressor_inputs = all.slice(0, shape.pending_width());
  operands.compressor = compressor_vectors(module / "compressor", shape, shape.dimension);
  if (!shape.indexed()) return;
  operands.indexer.head_weights = all.slice(shape.pending_width(), operands.indexer.heads);
  operands.indexer.compressor =
      compressor_vectors(module / "indexer.compressor", shape, shape.index_dimension);
}

// `input` is float32. The sum goes apart, since a product that carries the norm reads `input` from many
// blocks.
Value normalize(const Scope& norm, Value input, float epsilon) {
  Program& program = norm.program();
  const AddNormOp op{input.columns, epsilon};
  const Value output = program.add_value(input.columns);
  const auto arguments = [input, output, weight = norm.norm(input.columns),
                          sum = program.add_value(input.columns, Precision::kFloat32)](const AddNormOp&,
                                                                                       Frame& frame) {
    return AddNormOp::Arguments{frame.read(input),   {},      frame.vector(weight),
                                frame.write(output), nullptr, frame.write(sum)};
  };
  program.body.emplace_back("query_norm", Call<AddNormOp>{[op](const Target&) { return op; }, arguments});
  return output;
}

void project_queries(const Scope& module, Value low_rank, const CompressedAttentionSettings& settings,
                     Slice heads, bool indexed, LatentOperands& operands) {
  const int64_t width = heads.count * settings.dimension;
  std::vector<Projection> projections = {
      {"wq_b", int64_t{settings.heads} * settings.dimension, heads * settings.dimension}};
  if (indexed)
    projections.push_back({"indexer.wq_b", int64_t{settings.index_heads} * settings.index_dimension});
  const Value normed = normalize(module / "q_norm", low_rank, settings.norm_epsilon);
  const Value all =
      project(module, "queries", WeightKind::kAttention, normed, projections, Precision::kActivation);
  operands.queries = all.slice(0, width);
  operands.indexer.queries = all.slice(width, all.columns - width);
}

// A GPU attends for 16 heads at a time, so a rank with fewer also computes some of its neighbour's.
Slice heads_to_attend(Slice own, int64_t all) {
  constexpr int64_t kHeadsAtOnce = 16;
  if (all % kHeadsAtOnce != 0) return own;
  const int64_t first = own.first / kHeadsAtOnce * kHeadsAtOnce;
  return {first, round_up(own.end(), kHeadsAtOnce) - first};
}

Value project_output(const Scope& module, Value attended, int64_t hidden,
                     const CompressedAttentionSettings& settings, Slice groups) {
  Program& program = module.program();
  LinearOp grouped;
  grouped.groups = groups.count;
  const int64_t width = settings.output_groups * settings.output_rank;
  const Slice own = groups * settings.output_rank;
  const Value low_rank = program.add_value(own.count);
  const WeightId first = module.projections(WeightKind::kAttention, {"wo_a"}, width,
                                            attended.columns / groups.count, MatrixRole::kReadsResidual);
  program.body.push_back(
      product("output_groups", attended, keep_rows(module, first, {own}), low_rank, grouped));
  const WeightId second =
      module.projections(WeightKind::kAttention, {"wo_b"}, hidden, width, MatrixRole::kWritesResidual);
  keep_columns(module, second, own);
  const Value update = program.add_value(hidden);
  program.body.push_back(product("attention_output", low_rank, second, update));
  return sum_of_parts(module, update);
}

}  // namespace

Value compressed_attention(const Scope& module, Value input, const CompressedAttentionSettings& settings,
                           int ratio) {
  const LatentShape shape{.dimension = settings.dimension,
                          .rotated = settings.rotated,
                          .window = settings.window,
                          .ratio = ratio,
                          .index_dimension = ratio == kIndexedRatio ? settings.index_dimension : 0,
                          .norm_epsilon = settings.norm_epsilon};
  // All heads read the same rows, so every rank keeps the whole cache, and runs the indexer.
  const Slice groups = own_share(module, "groups of heads", settings.output_groups);
  const Slice own_heads = groups * (settings.heads / settings.output_groups);
  const Slice heads = heads_to_attend(own_heads, settings.heads);
  const Value low_rank =
      project(module, "query_and_row", WeightKind::kAttention, input,
              {{"wq_a", settings.query_rank}, {"wkv", shape.dimension}}, Precision::kFloat32);
  LatentOperands operands{.latent = low_rank.slice(settings.query_rank, shape.dimension),
                          .frequencies = module.shared_vector(ratio == 0 ? settings.window_frequencies
                                                                         : settings.compressed_frequencies),
                          .norm = (module / "kv_norm").norm(shape.dimension),
                          .sinks = module.program().add_vector(
                              keep_values((module / "attn_sink").bias_if(true, {settings.heads}), {heads})),
                          .indexer = {.heads = settings.index_heads, .top_k = settings.index_top_k}};
  if (ratio > 0) project_compressor_inputs(module, input, shape, operands);
  project_queries(module, low_rank.slice(0, settings.query_rank), settings, heads, shape.indexed(), operands);
  module.model().has_latent_cache = true;
  const Value attended = attend_to_latents(module.program(), shape, operands);
  const Slice own = (own_heads + -heads.first) * settings.dimension;
  return project_output(module, attended.slice(own.first, own.count), input.columns, settings, groups);
}

}  // namespace nybble
