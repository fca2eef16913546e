#include <algorithm>
#include <limits>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/latent_heads.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

using Arguments = LatentStoreOp::Arguments;

void store_token(const LatentShape& shape, const Arguments& arguments, int64_t token) {
  const int sequence = arguments.batch.token_sequences[token];
  const int position = arguments.batch.positions[token];
  LatentHead storage;
  const auto row = std::span(storage).first(shape.dimension);
  rms_normalize(arguments.latent.row<float>(token), arguments.norm, shape.norm_epsilon, row.data(),
                shape.dimension);
  PairRotation(shape, arguments.frequencies, position).apply(row);
  shape.row().encode(row, shape.window_row(arguments.cache, sequence, position));
  if (shape.ratio == 0) return;
  std::copy_n(arguments.compressor_inputs.row<float>(token), shape.pending_width(),
              shape.pending_row(arguments.cache, sequence, position));
}

// Writes the normalised `entry` that `token` completes.
void compress(const LatentShape& shape, const Arguments& arguments, int64_t token,
              const LatentStoreOp::Compressor& compressor, int first_column, std::span<float> entry) {
  const int last = arguments.batch.positions[token];
  const auto size = static_cast<int>(entry.size());
  const int width = shape.compressor_width(size);
  const auto for_each_term = [&](auto visit) {
    for (int position = std::max(last + 1 - shape.pending_tokens(), 0); position <= last; ++position) {
      const int half = position > last - shape.ratio ? width - size : 0;
      const float* values =
          shape.pending_row(arguments.cache, arguments.batch.token_sequences[token], position) +
          first_column + half;
      const float* bias = compressor.position_bias + position % shape.ratio * width + half;
      for (int channel = 0; channel < size; ++channel)
        visit(channel, values[channel], values[width + channel] + bias[channel]);
    }
  };
  LatentHead largest;
  largest.fill(-std::numeric_limits<float>::infinity());
  for_each_term([&](int channel, float, float gate) { largest[channel] = std::max(largest[channel], gate); });
  LatentHead totals{};
  std::ranges::fill(entry, 0.0F);
  for_each_term([&](int channel, float value, float gate) {
    const float mass = std::exp(gate - largest[channel]);
    totals[channel] += mass;
    entry[channel] += mass * value;
  });
  for (int channel = 0; channel < size; ++channel) entry[channel] /= totals[channel];
  rms_normalize(entry.data(), compressor.norm, shape.norm_epsilon, entry.data(), size);
}

void store_entry(const LatentShape& shape, const Arguments& arguments, int64_t token) {
  const int sequence = arguments.batch.token_sequences[token];
  const int position = arguments.batch.positions[token];
  if ((position + 1) % shape.ratio != 0) return;
  const int entry = position / shape.ratio;
  const PairRotation rotation(shape, arguments.frequencies, entry * shape.ratio);
  LatentHead storage;
  const auto row = std::span(storage).first(shape.dimension);
  compress(shape, arguments, token, arguments.entries, 0, row);
  rotation.apply(row);
  shape.row().encode(row, shape.entry_row(arguments.cache, sequence, entry));
  if (!shape.indexed()) return;
  const auto key = std::span(storage).first(shape.index_dimension);
  compress(shape, arguments, token, arguments.index_keys, shape.first_index_column(), key);
  rotation.apply(key);
  apply_hadamard(key);
  shape.index_row().encode(key, shape.index_key(arguments.cache, sequence, entry));
}

Assessment assess(const LatentStoreOp& op, int64_t tokens, const DeviceDescription& device) {
  return assess_latent(op.shape, device, op.bytes(tokens), 0);
}

void launch(const LatentStoreOp& op, const Arguments& arguments, const LaunchContext& /*context*/) {
  const auto for_each_token = [&](auto store) {
    parallel_for(arguments.tokens(), 4, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) store(op.shape, arguments, token);
    });
  };
  for_each_token(store_token);
  if (op.shape.ratio > 0) for_each_token(store_entry);
}

}  // namespace

Kernel<LatentStoreOp> latent_store_kernel() {
  return {"avx2_latent_store", Backend::kCpu, {Feature::kAvx2}, assess, launch};
}

}  // namespace nybble::cpu
