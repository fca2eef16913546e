#pragma once

#include "nybble/backends/cuda/weights/tile.cuh"

namespace nybble::cuda {

// A bf16 tile read one step at a time. Read whole, it would be carried round the loop in the very registers
// that wgmma takes, and the assembler lets the next tile overwrite those while products still read them.
struct SteppedBf16Tile {
  const uint4* own;

  SteppedBf16Tile() = default;
  __device__ explicit SteppedBf16Tile(const std::byte* tile)
      : own(reinterpret_cast<const uint4*>(tile) + lane_index()) {}

  __device__ uint4 step(int index, const WeightView&) const { return own[index * 32]; }
};

// How a kernel on wgmma reads a Tile.
template <class Tile>
using WgmmaTile = std::conditional_t<std::is_same_v<Tile, Bf16Tile>, SteppedBf16Tile, Tile>;

}  // namespace nybble::cuda
