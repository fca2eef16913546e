#include <array>
#include <numeric>

#include "nybble/backends/reference/operations.h"
#include "nybble/backends/reference/rows.h"

namespace nybble::reference {
namespace {

using Row = std::vector<double>;

// The first `count` projections of a token's streams, over their RMS.
Row project(const MhcSettings& settings, const Row& streams, const float* projection, int count) {
  const double squares = std::inner_product(streams.begin(), streams.end(), streams.begin(), 0.0);
  const double factor = mhc::inverse_rms(settings, squares / static_cast<double>(streams.size()));
  Row mixes(count);
  for (int mix = 0; mix < count; ++mix) {
    mixes[mix] =
        factor * std::inner_product(streams.begin(), streams.end(), projection + mix * streams.size(), 0.0);
  }
  return mixes;
}

Row collapse(const MhcShape& shape, const MhcSettings& settings, const Row& streams, const Row& mixes,
             const MhcWeights& weights) {
  std::array<double, kMhcStreams> pre{};
  mhc::pre_weights(settings, mixes.data(), weights.scales, weights.bases, pre.data());
  Row collapsed(shape.hidden);
  for (int64_t index = 0; index < shape.residual_columns(); ++index) {
    collapsed[index % shape.hidden] += pre[index / shape.hidden] * streams[index];
  }
  if (weights.norm.data == nullptr) return collapsed;
  collapsed = round_row(collapsed, shape.dtype);
  const Row norm = read_row(weights.norm, 0);
  rms_normalize(collapsed, std::vector<float>(norm.begin(), norm.end()).data(), settings.norm_epsilon);
  return collapsed;
}

void write_mixing(const MhcSettings& settings, const Row& mixes, const float* scales, const float* bases,
                  const MhcMixing& mixing, int64_t token) {
  std::array<double, kMhcStreams> post{};
  std::array<double, kMhcPairs> combination{};
  mhc::post_weights(settings, mixes.data(), scales, bases, post.data());
  mhc::combination_weights(settings, mixes.data(), scales, bases, combination.data());
  write_row(mixing.post, token, post);
  write_row(mixing.combination, token, combination);
}

}  // namespace

void run(const MhcPreOp& op, const MhcPreOp::Arguments& arguments) {
  const MhcWeights& weights = arguments.weights;
  for (int64_t token = 0; token < arguments.tokens(); ++token) {
    const Row streams = read_row(arguments.residual, token);
    const Row mixes = project(op.settings, streams, weights.projection, kMhcMixes);
    write_mixing(op.settings, mixes, weights.scales, weights.bases, arguments.mixing, token);
    write_row(arguments.layer_input, token, collapse(op.shape, op.settings, streams, mixes, weights));
  }
}

void run(const MhcPostOp& op, const MhcPostOp::Arguments& arguments) {
  const int64_t hidden = op.shape.hidden;
  for (int64_t token = 0; token < arguments.tokens(); ++token) {
    const Row layer_output = read_row(arguments.layer_output, token);
    const Row streams = read_row(arguments.residual, token);
    const Row post = read_row(arguments.mixing.post, token);
    const Row combination = read_row(arguments.mixing.combination, token);
    Row mixed(streams.size());
    for (int64_t index = 0; index < std::ssize(mixed); ++index) {
      const int64_t target = index / hidden;
      const int64_t column = index % hidden;
      mixed[index] = post[target] * layer_output[column];
      for (int64_t source = 0; source < kMhcStreams; ++source) {
        mixed[index] += combination[source * kMhcStreams + target] * streams[source * hidden + column];
      }
    }
    write_row(arguments.output, token, mixed);
  }
}

void run(const MhcPostPreOp& op, const MhcPostPreOp::Arguments& arguments) {
  run(MhcPostOp{op.shape}, arguments.post);
  run(MhcPreOp{op.shape, op.settings}, arguments.pre());
}

void run(const MhcHeadOp& op, const MhcHeadOp::Arguments& arguments) {
  for (int64_t token = 0; token < arguments.tokens(); ++token) {
    const int64_t row = arguments.selected_rows != nullptr ? arguments.selected_rows[token] : token;
    const Row streams = read_row(arguments.residual, row);
    const Row mixes = project(op.settings, streams, arguments.weights.projection, kMhcStreams);
    write_row(arguments.output, token, collapse(op.shape, op.settings, streams, mixes, arguments.weights));
  }
}

void run(const MhcSinkhornOp& op, const MhcSinkhornOp::Arguments& arguments) {
  for (int64_t token = 0; token < arguments.tokens(); ++token) {
    const Row mixes = read_row(arguments.mixes, token);
    std::array<double, kMhcStreams> pre{};
    mhc::pre_weights(op.settings, mixes.data(), arguments.scales, arguments.bases, pre.data());
    write_row(arguments.pre, token, pre);
    write_mixing(op.settings, mixes, arguments.scales, arguments.bases, arguments.mixing, token);
  }
}

}  // namespace nybble::reference
