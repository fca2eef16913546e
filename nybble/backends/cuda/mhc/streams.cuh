// What a thread does to eight columns of a token's four streams: mix, collapse and normalise them.
#pragma once

#include "nybble/backends/cuda/chunk.cuh"
#include "nybble/backends/cuda/mhc/launchers.h"

namespace nybble::cuda::mhc {

// What goes into one stream of the new residual.
struct TargetWeights {
  float post;
  float sources[kMhcStreams];
};

struct Streams {
  PackedChunk<Bf16> chunks[kMhcStreams] = {};

  __device__ static Streams load(const Bf16* first, int hidden) {
    Streams streams;
#pragma unroll
    for (int stream = 0; stream < kMhcStreams; ++stream) {
      streams.chunks[stream] = PackedChunk<Bf16>::load(first + stream * hidden);
    }
    return streams;
  }

  __device__ void store(Bf16* first, int hidden) const {
#pragma unroll
    for (int stream = 0; stream < kMhcStreams; ++stream) chunks[stream].store(first + stream * hidden);
  }

  __device__ PackedChunk<Bf16> collapse(const float (&weights)[kMhcStreams]) const {
    Chunk sum;
#pragma unroll
    for (int stream = 0; stream < kMhcStreams; ++stream)
      sum.add_scaled(weights[stream], chunks[stream].unpack());
    return PackedChunk<Bf16>::of(sum);
  }

  // Two columns at a time, which takes fewer registers than a stream at a time.
  __device__ Streams after_post(PackedChunk<Bf16> layer_output,
                                const TargetWeights (&weights)[kMhcStreams]) const {
    Streams mixed;
#pragma unroll
    for (int word = 0; word < PackedChunk<Bf16>::kWords; ++word) {
#pragma unroll
      for (int target = 0; target < kMhcStreams; ++target) {
        const float2 added = unpack_bf16(layer_output.words[word]);
        float2 sum{weights[target].post * added.x, weights[target].post * added.y};
#pragma unroll
        for (int source = 0; source < kMhcStreams; ++source) {
          const float2 pair = unpack_bf16(chunks[source].words[word]);
          const float weight = weights[target].sources[source];
          sum = {fmaf(weight, pair.x, sum.x), fmaf(weight, pair.y, sum.y)};
        }
        mixed.chunks[target].words[word] = pack_bf16(sum.x, sum.y);
      }
    }
    return mixed;
  }
};

// The RMSNorm after the collapse.
__device__ inline PackedChunk<Bf16> normalize(PackedChunk<Bf16> collapsed, const Chunk& weights,
                                              float mean_square, float epsilon) {
  const float factor = rsqrtf(mean_square + epsilon);
  Chunk result = collapsed.unpack();
#pragma unroll
  for (int index = 0; index < kChunkColumns; ++index) result.values[index] *= factor * weights.values[index];
  return PackedChunk<Bf16>::of(result);
}

}  // namespace nybble::cuda::mhc
