#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/latent_heads.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

using Arguments = SelectEntriesOp::Arguments;

constexpr int kTileKeys = 16;
constexpr int kTileHeads = 64;

// For one token at a time, whose entries the threads share.
struct Workspace {
  Workspace(const SelectEntriesOp& op, std::byte* memory)
      : queries(reinterpret_cast<float*>(memory)),
        scores(queries + query_floats(op)),
        entries(reinterpret_cast<int32_t*>(scores + most_entries(op))) {}

  static int64_t query_floats(const SelectEntriesOp& op) {
    return int64_t{op.heads} * op.shape.index_dimension;
  }
  static int64_t most_entries(const SelectEntriesOp& op) { return op.max_context / kIndexedRatio; }
  static int64_t bytes(const SelectEntriesOp& op) { return 4 * (query_floats(op) + 2 * most_entries(op)); }

  float* queries;
  float* scores;
  int32_t* entries;
};

void prepare_queries(const SelectEntriesOp& op, const Arguments& arguments, int64_t token, float* queries) {
  const IndexRow stored = op.shape.index_row();
  const PairRotation rotation(op.shape, arguments.frequencies, arguments.batch.positions[token]);
  std::copy_n(arguments.queries.row<float>(token), Workspace::query_floats(op), queries);
  for (int64_t head = 0; head < op.heads; ++head) {
    const std::span query(queries + head * stored.dimension, stored.dimension);
    rotation.apply(query);
    apply_hadamard(query);
    std::array<uint8_t, sizeof(LatentHead)> rounded;
    stored.encode(query, rounded.data());
    stored.decode(rounded.data(), query);
  }
}

void score_tile(const SelectEntriesOp& op, const Arguments& arguments, int64_t token, int first, int count,
                const Workspace& workspace) {
  const int64_t size = op.shape.index_dimension;
  std::array<float, size_t{kTileKeys} * kMaxHeadDimension> keys;
  for (int key = 0; key < kTileKeys; ++key) {
    const int entry = first + std::min(key, count - 1);
    op.shape.index_row().decode(
        op.shape.index_key(arguments.cache, arguments.batch.token_sequences[token], entry),
        std::span(keys).subspan(key * size, size));
  }
  std::array<float, kTileKeys> scores{};
  for (int first_head = 0; first_head < op.heads; first_head += kTileHeads) {
    const int heads = std::min(kTileHeads, op.heads - first_head);
    std::array<float, size_t{kTileHeads} * kTileKeys> products{};
    add_float_products(keys.data(), size, kTileKeys, size, workspace.queries + first_head * size, size, heads,
                       products.data());
    const float* weights = arguments.head_weights.row<float>(token) + first_head;
    for (int head = 0; head < heads; ++head) {
      for (int key = 0; key < kTileKeys; ++key)
        scores[key] += weights[head] * std::max(products[head * kTileKeys + key], 0.0F);
    }
  }
  std::copy_n(scores.begin(), count, workspace.scores + first);
}

void choose(const Workspace& workspace, int visible, int top_k, int32_t* chosen) {
  const auto rank = [&](int32_t entry) {
    const float score = workspace.scores[entry];
    return std::isnan(score) ? std::tuple(1, 0.0F, -entry) : std::tuple(0, score, -entry);
  };
  const std::span entries(workspace.entries, visible);
  std::iota(entries.begin(), entries.end(), 0);
  std::ranges::nth_element(entries, entries.begin() + top_k, std::greater(), rank);
  std::ranges::partial_sort_copy(entries.first(top_k), std::span(chosen, top_k));
}

Assessment assess(const SelectEntriesOp& op, int64_t tokens, const DeviceDescription& device) {
  const int64_t typical_entries = 2 * int64_t{op.top_k};
  Assessment assessment = assess_latent(op.shape, device, typical_entries * op.shape.index_row().bytes(),
                                        2 * tokens * typical_entries * Workspace::query_floats(op));
  assessment.workspace_bytes = Workspace::bytes(op);
  return assessment;
}

void launch(const SelectEntriesOp& op, const Arguments& arguments, const LaunchContext& context) {
  const Workspace workspace(op, context.workspace);
  for (int64_t token = 0; token < arguments.tokens(); ++token) {
    const int visible = op.shape.visible_entries(arguments.batch.positions[token]);
    if (visible <= op.top_k) continue;
    prepare_queries(op, arguments, token, workspace.queries);
    parallel_for(ceil_div(visible, kTileKeys), 4, [&](int64_t begin, int64_t end) {
      for (auto first = static_cast<int>(begin * kTileKeys); first < end * kTileKeys; first += kTileKeys)
        score_tile(op, arguments, token, first, std::min(kTileKeys, visible - first), workspace);
    });
    choose(workspace, visible, op.top_k, arguments.chosen.row<int32_t>(token));
  }
}

}  // namespace

Kernel<SelectEntriesOp> select_entries_kernel() {
  return {"avx2_select_entries", Backend::kCpu, {Feature::kAvx2}, assess, launch};
}

}  // namespace nybble::cpu
