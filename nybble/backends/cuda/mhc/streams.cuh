// What a thread does to eight columns of a token's four streams: mix, collapse and normalise them.
#pragma once

#include "nybble/backends/cuda/chunk.cuh"
#include "nybble/backends/cuda/mhc/launchers.h"

namespace nybble::cuda::mhc {

// What goes into one stream of the new residual.
struct TargetWeights {
  float post = 0;
  float sources[kMhcStreams] = {};

  __device__ static TargetWeights load(const MhcMixing& mixing, int64_t token, int target) {
    TargetWeights weights{mixing.post.row<float>(token)[target]};
#pragma unroll
    for (int source = 0; source < kMhcStreams; ++source) {
      weights.sources[source] = mixing.combination.row<float>(token)[source * kMhcStreams + target];
    }
    return weights;
  }
};

struct Streams {
  PackedChunk<Bf16> chunks[kMhcStreams] = {};

  __device__ static Streams load(const MatrixView& residual, int64_t token, int column) {
    Streams streams;
#pragma unroll
    for (int stream = 0; stream < kMhcStreams; ++stream) {
      streams.chunks[stream] = PackedChunk<Bf16>::load(place(residual, token, stream, column));
    }
    return streams;
  }

  __device__ void store(const MatrixView& residual, int64_t token, int column) const {
#pragma unroll
    for (int stream = 0; stream < kMhcStreams; ++stream) {
      chunks[stream].store(place(residual, token, stream, column));
    }
  }

  // start + Σ weights[stream] · stream
  __device__ PackedChunk<Bf16> weighted_sum(const float (&weights)[kMhcStreams], Chunk start = {}) const {
#pragma unroll
    for (int stream = 0; stream < kMhcStreams; ++stream)
      start.add_scaled(weights[stream], chunks[stream].unpack());
    return PackedChunk<Bf16>::of(start);
  }

  // `weights_of(target)` gives that stream's TargetWeights.
  template <class WeightsOf>
  __device__ Streams after_post(PackedChunk<Bf16> layer_output, WeightsOf weights_of) const {
    Streams mixed;
#pragma unroll
    for (int target = 0; target < kMhcStreams; ++target) {
      const TargetWeights weights = weights_of(target);
      Chunk start;
      start.add_scaled(weights.post, layer_output.unpack());
      mixed.chunks[target] = weighted_sum(weights.sources, start);
    }
    return mixed;
  }

 private:
  __device__ static Bf16* place(const MatrixView& residual, int64_t token, int stream, int column) {
    return residual.row<Bf16>(token) + stream * static_cast<int>(residual.columns / kMhcStreams) + column;
  }
};

// The RMSNorm after the collapse, if there is one.
class ChunkNorm {
 public:
  ChunkNorm() = default;
  __device__ ChunkNorm(const MatrixView& norm, int column) : present_(norm.data != nullptr) {
    if (present_ && column < norm.columns) weights_ = load_chunk(norm, 0, column);
  }

  __device__ PackedChunk<Bf16> apply(PackedChunk<Bf16> collapsed, float mean_square, float epsilon) const {
    if (!present_) return collapsed;
    const float factor = rsqrtf(mean_square + epsilon);
    Chunk result = collapsed.unpack();
#pragma unroll
    for (int index = 0; index < kChunkColumns; ++index)
      result.values[index] *= factor * weights_.values[index];
    return PackedChunk<Bf16>::of(result);
  }

 private:
  bool present_ = false;
  Chunk weights_;
};

}  // namespace nybble::cuda::mhc
