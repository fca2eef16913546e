// How a warp brings a strip's tiles to shared memory, from either layout.
#pragma once

#include "nybble/backends/cuda/weights/tile.cuh"

namespace nybble::cuda {

// One lane's part of that.
template <class Tile>
class TileSource {
 public:
  TileSource() = default;
  __device__ TileSource(const WeightView& weight, int expert, int strip, int first_tile = 0)
      : next_(weight.strip(expert, strip) + first_tile * kBytes + lane_index() * 16) {}

  // Starts the copy of the tile that is `ahead` of the next. `target` includes the lane's 16-byte offset.
  __device__ void copy(ptx::SharedAddress target, int ahead = 0) const {
    const std::byte* source = next_ + ahead * kBytes;
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += 512) {
      if (offset + 512 <= kBytes || lane_index() * 16 < kBytes - offset) {
        ptx::copy_16(target + offset, source + offset);
      }
    }
  }

  __device__ void advance() { next_ += kBytes; }

  // `index` counts the tiles of the strip.
  __device__ static Tile read(const std::byte* copied, int /*index*/) { return Tile(copied); }

 private:
  static constexpr int kBytes = tile_bytes(Tile::kFormat);

  const std::byte* next_;
};

// Two lanes copy each row's codes, and one of the first 16 its scales.
template <WeightFormat kStored>
class TileSource<RowsTile<kStored>> {
 public:
  TileSource() = default;
  __device__ TileSource(const WeightView& weight, int expert, int strip, int first_tile = 0)
      : next_(first_tile) {
    const RowsGeometry rows = RowsGeometry::of(weight.geometry, kStored);
    codes_ = weight.tiles + rows.code_offset(expert, strip * kStripRows + lane_index() / 2) +
             lane_index() % 2 * 16;
    scales_ = weight.tiles + rows.scale_offset(expert, strip * kStripRows + lane_index() % kStripRows, 0);
  }

  __device__ void copy(ptx::SharedAddress target, int ahead = 0) const {
    const unsigned tile = next_ + ahead;
    ptx::copy_16(target, codes_ + tile * (kTileColumns / 2));
    if (lane_index() >= kStripRows) return;
    const unsigned scale_tile = tile * RowsTile<kStored>::kBlocks / kScaleTileColumns;
    ptx::copy_4(target - lane_index() * 12 + kTileCodeBytes,
                scales_ + scale_tile * (kScaleTileRows * kScaleTileColumns));
  }

  __device__ void advance() { ++next_; }

  __device__ static RowsTile<kStored> read(const std::byte* copied, int index) { return {copied, index}; }

 private:
  const std::byte* codes_;
  const std::byte* scales_;
  int next_;
};

}  // namespace nybble::cuda
