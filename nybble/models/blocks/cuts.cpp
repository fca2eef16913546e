#include "nybble/models/blocks/cuts.h"

#include <utility>

#include "nybble/program/sum_over_ranks.h"

namespace nybble {
namespace {

WeightMatrix rows_of(const WeightMatrix& matrix, Slice rows) {
  if (!matrix.recipe) return matrix.slice_rows(rows.first, rows.count);
  WeightMatrix part = matrix;
  part.rows = rows.count;
  part.recipe = {random_bits(matrix.recipe->seed, rows.first), matrix.recipe->deviation};
  return part;
}

template <class Element>
void keep_runs(std::vector<Element>& all, Slice runs, int64_t count) {
  const Slice kept = runs * (std::ssize(all) / count);
  all = std::vector<Element>(all.begin() + kept.first, all.begin() + kept.end());
}

}  // namespace

Slice own_share(const Scope& module, std::string_view things, int64_t total, int64_t unit,
                std::string_view remedy) {
  const Shard& shard = module.shard();
  require(ceil_div(total, unit) >= shard.ranks, "tensor_parallel_size ", shard.ranks, " cannot split ",
          module.name(), ", which has ", total, " ", things, unit > 1 ? concat(" in blocks of ", unit) : "",
          "; use at most ", ceil_div(total, unit), remedy);
  return shard.share_of(total, unit);
}

// A generated matrix may not say whether its checkpoint has blocks of FP8 scales.
int64_t column_unit(const Scope& module, WeightId weight) {
  const WeightMatrix& matrix = module.program()[weight].stack.matrices.front();
  const bool has_blocks = matrix.fp8_scales.scales_per_row > 1 ||
                          (matrix.recipe && fp8_blocks(matrix.columns) >= module.shard().ranks);
  return matrix.format == WeightFormat::kFp8 && has_blocks ? kFp8WeightBlock
                                                           : block_size(WeightFormat::kMxfp4);
}

WeightId keep_rows(const Scope& module, WeightId weight, const std::vector<Slice>& rows) {
  if (module.shard().ranks == 1) return weight;
  WeightStack& stack = module.program()[weight].stack;
  std::vector<Slice> of_bias;
  int64_t first_row = 0;
  stack.uncut = std::exchange(stack.matrices, {});
  for (const WeightMatrix& matrix : stack.uncut) {
    for (const Slice kept : rows) {
      stack.matrices.push_back(rows_of(matrix, kept));
      of_bias.push_back(kept + first_row);
    }
    first_row += matrix.rows;
  }
  if (!stack.bias.empty()) stack.bias = keep_values(stack.bias, of_bias);
  return weight;
}

WeightId keep_columns(const Scope& module, WeightId weight, Slice columns) {
  if (module.shard().ranks == 1) return weight;
  WeightStack& stack = module.program()[weight].stack;
  stack.columns = columns;
  if (module.shard().rank > 0) std::ranges::fill(stack.bias, 0);
  return weight;
}

void keep_experts(const Scope& module, WeightId weight, Slice experts) {
  WeightStack& stack = module.program()[weight].stack;
  keep_runs(stack.matrices, experts, stack.experts);
  keep_runs(stack.bias, experts, stack.experts);
  stack.experts = experts.count;
}

std::vector<float> keep_values(const std::vector<float>& values, const std::vector<Slice>& kept) {
  std::vector<float> own;
  for (const Slice slice : kept)
    own.insert(own.end(), values.begin() + slice.first, values.begin() + slice.end());
  return own;
}

Value sum_of_parts(const Scope& module, Value part) {
  Program& program = module.program();
  const int64_t ranks = module.shard().ranks;
  if (ranks > 1) program.body.push_back(sum_over_ranks(program, part, {0, part.columns}, ranks));
  return part;
}

}  // namespace nybble
