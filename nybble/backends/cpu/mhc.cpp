// A task is a tile of tokens, which share each load of the projection. The fused kernel takes a tile through
// post and then pre while its new residual is still in the cache. A token's results do not depend on its
// tile.
#include "nybble/backends/cpu/chunks.h"
#include "nybble/backends/cpu/kernels.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kTileTokens = 6;

// Calls visit(first token, count). Few tokens get smaller tiles, to keep every thread busy.
template <class Visit>
void for_each_tile(int64_t tokens, const Visit& visit) {
  parallel_for(tokens, std::min(kTileTokens, ceil_div(tokens, thread_count())),
               [&](int64_t begin, int64_t end) { visit(begin, static_cast<int>(end - begin)); });
}

void mix_streams(const MhcPostOp::Arguments& arguments, int64_t token) {
  const int64_t hidden = arguments.layer_output.columns;
  const float* post = arguments.mixing.post.row<float>(token);
  const float* combination = arguments.mixing.combination.row<float>(token);
  for_each_chunk(hidden, [&](int64_t first, int64_t count) {
    Chunk layer_output;
    std::array<Chunk, kMhcStreams> streams;
    load_chunk(arguments.layer_output, token, first, count, layer_output.data());
    for (int source = 0; source < kMhcStreams; ++source) {
      load_chunk(arguments.residual, token, source * hidden + first, count, streams[source].data());
    }
    for (int target = 0; target < kMhcStreams; ++target) {
      Chunk mixed{};
      add_scaled(mixed.data(), layer_output.data(), post[target], count);
      for (int source = 0; source < kMhcStreams; ++source) {
        add_scaled(mixed.data(), streams[source].data(), combination[source * kMhcStreams + target], count);
      }
      store_chunk(arguments.output, token, target * hidden + first, count, mixed.data());
    }
  });
}

// [tokens, kMixes]: the projections of a tile's residual, over its RMS.
template <int kMixes>
std::array<float, kTileTokens * kMixes> project(const MhcSettings& settings, const MatrixView& residual,
                                                const float* projection) {
  const int tokens = static_cast<int>(residual.rows);
  std::array<float, kTileTokens * kMixes> mixes{};
  std::array<float, kTileTokens> squares{};
  for_each_chunk(residual.columns, [&](int64_t first, int64_t count) {
    std::array<float, kTileTokens * kChunkColumns> panel;
    for (int token = 0; token < tokens; ++token) {
      load_chunk(residual, token, first, count, &panel[token * kChunkColumns]);
      squares[token] += sum_of_squares(&panel[token * kChunkColumns], count);
    }
    add_float_products(projection + first, residual.columns, kMixes, count, panel.data(), kChunkColumns,
                       tokens, mixes.data());
  });
  for (int token = 0; token < tokens; ++token) {
    const float factor = mhc::inverse_rms(settings, squares[token] / static_cast<float>(residual.columns));
    for (int mix = 0; mix < kMixes; ++mix) mixes[token * kMixes + mix] *= factor;
  }
  return mixes;
}

void normalize_in_place(const MatrixView& output, int64_t token, const MatrixView& weight, float epsilon) {
  Chunk values;
  Chunk weights;
  float squares = 0;
  for_each_chunk(output.columns, [&](int64_t first, int64_t count) {
    load_chunk(output, token, first, count, values.data());
    squares += sum_of_squares(values.data(), count);
  });
  const float factor = 1 / std::sqrt(squares / static_cast<float>(output.columns) + epsilon);
  for_each_chunk(output.columns, [&](int64_t first, int64_t count) {
    load_chunk(output, token, first, count, values.data());
    load_chunk(weight, 0, first, count, weights.data());
    for (int64_t index = 0; index < count; ++index) values[index] = values[index] * factor * weights[index];
    store_chunk(output, token, first, count, values.data());
  });
}

void collapse(const MhcSettings& settings, const MatrixView& residual, const MhcWeights& weights,
              const float* mixes, const MatrixView& output, int64_t token) {
  std::array<float, kMhcStreams> pre{};
  mhc::pre_weights(settings, mixes, weights.scales, weights.bases, pre.data());
  for_each_chunk(output.columns, [&](int64_t first, int64_t count) {
    Chunk collapsed{};
    Chunk values;
    for (int stream = 0; stream < kMhcStreams; ++stream) {
      load_chunk(residual, token, stream * output.columns + first, count, values.data());
      add_scaled(collapsed.data(), values.data(), pre[stream], count);
    }
    store_chunk(output, token, first, count, collapsed.data());
  });
  if (weights.norm.data != nullptr) normalize_in_place(output, token, weights.norm, settings.norm_epsilon);
}

void write_mixing(const MhcSettings& settings, const float* mixes, const float* scales, const float* bases,
                  const MhcMixing& mixing, int64_t token) {
  mhc::post_weights(settings, mixes, scales, bases, mixing.post.row<float>(token));
  mhc::combination_weights(settings, mixes, scales, bases, mixing.combination.row<float>(token));
}

void pre_tile(const MhcSettings& settings, const MhcPreOp::Arguments& arguments, int64_t first, int tokens) {
  const MhcWeights& weights = arguments.weights;
  const auto mixes =
      project<kMhcMixes>(settings, arguments.residual.slice_rows(first, tokens), weights.projection);
  for (int64_t index = 0; index < tokens; ++index) {
    const float* token_mixes = &mixes[index * kMhcMixes];
    write_mixing(settings, token_mixes, weights.scales, weights.bases, arguments.mixing, first + index);
    collapse(settings, arguments.residual, weights, token_mixes, arguments.layer_input, first + index);
  }
}

void launch_pre(const MhcPreOp& op, const MhcPreOp::Arguments& arguments, const LaunchContext&) {
  for_each_tile(arguments.tokens(),
                [&](int64_t first, int tokens) { pre_tile(op.settings, arguments, first, tokens); });
}

void launch_post(const MhcPostOp&, const MhcPostOp::Arguments& arguments, const LaunchContext&) {
  for_each_tile(arguments.tokens(), [&](int64_t first, int tokens) {
    for (int64_t token = first; token < first + tokens; ++token) mix_streams(arguments, token);
  });
}

void launch_post_pre(const MhcPostPreOp& op, const MhcPostPreOp::Arguments& arguments, const LaunchContext&) {
  for_each_tile(arguments.tokens(), [&](int64_t first, int tokens) {
    for (int64_t token = first; token < first + tokens; ++token) mix_streams(arguments.post, token);
    pre_tile(op.settings, arguments.pre(), first, tokens);
  });
}

void launch_head(const MhcHeadOp& op, const MhcHeadOp::Arguments& arguments, const LaunchContext&) {
  // The head's projection is small, so selected rows, which lie apart, lose little by not sharing it.
  for_each_tile(arguments.tokens(), [&](int64_t first, int tokens) {
    for (int64_t token = first; token < first + tokens; ++token) {
      const int64_t row = arguments.selected_rows != nullptr ? arguments.selected_rows[token] : token;
      const MatrixView residual = arguments.residual.slice_rows(row, 1);
      const auto mixes = project<kMhcStreams>(op.settings, residual, arguments.weights.projection);
      collapse(op.settings, residual, arguments.weights, mixes.data(), arguments.output.slice_rows(token, 1),
               0);
    }
  });
}

void launch_sinkhorn(const MhcSinkhornOp& op, const MhcSinkhornOp::Arguments& arguments,
                     const LaunchContext&) {
  const int64_t grain = items_per_task(int64_t{kMhcPairs} * op.settings.sinkhorn_iterations);
  parallel_for(arguments.tokens(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const float* mixes = arguments.mixes.row<float>(token);
      mhc::pre_weights(op.settings, mixes, arguments.scales, arguments.bases,
                       arguments.pre.row<float>(token));
      write_mixing(op.settings, mixes, arguments.scales, arguments.bases, arguments.mixing, token);
    }
  });
}

}  // namespace

void add_mhc_kernels(Catalogue& catalogue) {
  add_streaming_kernel<MhcPreOp>(catalogue, "avx2_mhc_pre", launch_pre);
  add_streaming_kernel<MhcPostOp>(catalogue, "avx2_mhc_post", launch_post);
  add_streaming_kernel<MhcPostPreOp>(catalogue, "avx2_mhc_post_pre", launch_post_pre);
  add_streaming_kernel<MhcHeadOp>(catalogue, "avx2_mhc_head", launch_head);
  add_streaming_kernel<MhcSinkhornOp>(catalogue, "avx2_mhc_sinkhorn", launch_sinkhorn);
}

}  // namespace nybble::cpu
