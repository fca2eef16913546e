#include <algorithm>
#include <utility>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/latent_heads.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

using Arguments = LatentAttentionOp::Arguments;

// A task's heads share the decoding of each row.
constexpr int kTaskHeads = 16;
constexpr int kTileLatents = 8;

// One head's softmax over the rows so far. The sink counts as a first row whose value is zero.
struct RunningSoftmax {
  float largest = 0;
  float total = 1;

  // `rows` is [scores, size], and `output` the sum so far, which is yet to be divided by the total.
  void add(std::span<const float> scores, const float* rows, std::span<float> output) {
    if (const float next = std::ranges::max(scores); next > largest) {
      const float shrink = std::exp(std::exchange(largest, next) - next);
      total *= shrink;
      for (float& value : output) value *= shrink;
    }
    for (const float score : scores) {
      const float mass = std::exp(score - largest);
      total += mass;
      add_scaled(output.data(), std::exchange(rows, rows + output.size()), mass, std::ssize(output));
    }
  }
};

void attend_heads(const LatentAttentionOp& op, const Arguments& arguments, int64_t token, int first_head) {
  const int64_t size = op.shape.dimension;
  const int heads = std::min(kTaskHeads, op.heads - first_head);
  const int position = arguments.batch.positions[token];
  const PairRotation rotation(op.shape, arguments.frequencies, position);
  const auto output = [&](int head) {
    return std::span(arguments.output.row<float>(token) + (first_head + head) * size, size);
  };

  LatentHead scale;
  scale.fill(1 / std::sqrt(static_cast<float>(size)));
  std::array<float, size_t{kTaskHeads} * kMaxHeadDimension> queries;
  std::array<RunningSoftmax, kTaskHeads> softmaxes;
  for (int head = 0; head < heads; ++head) {
    const auto query = std::span(queries).subspan(head * size, size);
    rms_normalize(arguments.queries.row<float>(token) + (first_head + head) * size, scale.data(),
                  op.shape.norm_epsilon, query.data(), size);
    rotation.apply(query);
    softmaxes[head].largest = arguments.sinks[first_head + head];
    std::ranges::fill(output(head), 0.0F);
  }

  std::array<float, size_t{kTileLatents} * kMaxHeadDimension> rows{};
  for (int first = 0; first < op.rows_taken(position); first += kTileLatents) {
    const int count = std::min(kTileLatents, op.rows_taken(position) - first);
    for (int row = 0; row < count; ++row)
      op.shape.row().decode(op.row_taken(arguments, token, first + row),
                            std::span(rows).subspan(row * size, size));
    std::array<std::array<float, kTileLatents>, kTaskHeads> scores{};
    add_float_products(rows.data(), size, kTileLatents, size, queries.data(), size, heads, scores[0].data());
    for (int head = 0; head < heads; ++head)
      softmaxes[head].add(std::span(scores[head]).first(count), rows.data(), output(head));
  }

  for (int head = 0; head < heads; ++head) {
    for (float& value : output(head)) value /= softmaxes[head].total;
    rotation.apply(output(head), -1);
  }
}

Assessment assess(const LatentAttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  const int64_t rows = op.shape.window + op.top_k;
  return assess_latent(op.shape, device, rows * op.shape.row().bytes(),
                       4 * tokens * rows * op.heads * op.shape.dimension);
}

void launch(const LatentAttentionOp& op, const Arguments& arguments, const LaunchContext& /*context*/) {
  const int tasks = ceil_div(op.heads, kTaskHeads);
  parallel_for(arguments.tokens() * tasks, 1, [&](int64_t task, int64_t) {
    attend_heads(op, arguments, task / tasks, static_cast<int>(task % tasks) * kTaskHeads);
  });
}

}  // namespace

Kernel<LatentAttentionOp> latent_attention_kernel() {
  return {"avx2_latent_attention", Backend::kCpu, {Feature::kAvx2}, assess, launch};
}

}  // namespace nybble::cpu
