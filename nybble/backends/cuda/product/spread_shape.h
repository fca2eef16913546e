// The shape of a block of a spread product (spread_block.cuh). Plain C++, shared by planner and launchers.
#pragma once

#include <algorithm>

#include "nybble/backends/cuda/product/shapes.h"

namespace nybble::cuda {

constexpr int kSpreadCrews = 3;  // of multiplying warps, which take the stages in turn
constexpr int kCrewWarps = 4;    // one on each scheduler
constexpr int kSpreadMultipliers = kSpreadCrews * kCrewWarps;
constexpr int kSpreadWarps = 16;
constexpr int kSpreadThreads = kSpreadWarps * 32;
constexpr int kMostSpreadTokens = 8;  // that meet one strip
constexpr int kMostSpreadStages = kSpreadWarps - 1;
constexpr int kSpreadStaticBytes = 1024;

// A result is one strip's sums for one token. A thread finishes each of its rows, and one warp may be busy.
constexpr int kMostSpreadResults = (kSpreadWarps - 1) * 32 / kStripRows;
// A row has each multiplier's sum. Results are padded, to spread them over the banks.
constexpr int kSpreadRowBytes = kSpreadMultipliers * 4;
constexpr int kSpreadResultBytes = kStripRows * kSpreadRowBytes + 16;

// Shared memory has two barriers for each stage, notes that are the kernel's own, the results, the rows of
// the input, and the ring.
constexpr int kSpreadNotes = 256;
constexpr int kSpreadResults = kSpreadNotes + 512;

struct SpreadShape {
  int strips;      // of a block
  int tokens;      // that meet each strip
  int warp_tiles;  // of a stage
  int strip_stages;
  // A crew's next stage is so many strips and stages on.
  int strips_a_round = kSpreadCrews / strip_stages;
  int stages_a_round = kSpreadCrews % strip_stages;
  int stages = 0;  // of the ring
  int stages_in_flight = 0;
  int row_bytes = 0;
  int input = 0;  // offsets
  int ring = 0;
  int shared_bytes = 0;

  static SpreadShape of(const WeightShape& weight, int strips, int tokens, int input_rows,
                        const DeviceDescription& device) {
    constexpr int kNeighbourStaticBytes = 7 * 1024;
    constexpr int kMostBytesInFlight = 48 * 1024;
    const bool is_dense = weight.experts == 1;
    // More bytes in flight would only queue, ahead of other kernels' loads.
    const int fewest_trips = is_dense ? 4 : 3;
    const int tiles = StripGeometry::of(weight).tiles;
    const auto half = static_cast<int>(device.shared_memory_per_block / 2 - kNeighbourStaticBytes);
    // Each stage costs its crew a few hundred cycles, so a lone strip that fits is only one for each.
    const int strip_bytes = tiles * tile_bytes(weight.format);
    const bool takes_one_round = strips == 1 && strip_bytes <= half * 3 / 4 &&
                                 strip_bytes + input_rows * tiles * kInputTileBytes <= half;
    // Experts' smaller ring has room for too few long stages of FP8.
    const int most_warp_tiles = (is_dense ? is_quantized(weight.format) : is_fp4(weight.format)) ? 4 : 2;
    const int wanted_stages = takes_one_round ? kSpreadCrews : ceil_div(tiles, kCrewWarps * most_warp_tiles);
    const int warp_tiles = ceil_div(tiles, wanted_stages * kCrewWarps);
    SpreadShape shape{strips, tokens, warp_tiles, ceil_div(tiles, kCrewWarps * warp_tiles)};
    shape.row_bytes = tiles * kInputTileBytes + 16;  // padded, to spread rows over the banks
    shape.input = kSpreadResults + strips * tokens * kSpreadResultBytes;
    shape.ring = round_up(shape.input + input_rows * shape.row_bytes, 128);

    const int stage_bytes = kCrewWarps * warp_tiles * tile_bytes(weight.format);
    const int all_stages = strips * shape.strip_stages;
    const int in_flight =
        std::min(ceil_div(all_stages, fewest_trips), ceil_div(kMostBytesInFlight, stage_bytes));
    // With half of the shared memory, the next kernel fits beside. A large dense product gains more by
    // filling all of it before its wait. Experts are not known so early.
    const int room =
        is_dense && int64_t{strips} * strip_bytes > half ? 2 * half + kNeighbourStaticBytes : half;
    const int fitting =
        std::min(std::max((room - shape.ring) / stage_bytes, in_flight + 2), kMostSpreadStages);
    // If the ring wraps, each of its places stays with one crew, which then sees every phase of its barrier.
    shape.stages = fitting >= all_stages ? all_stages : fitting / kSpreadCrews * kSpreadCrews;
    shape.stages_in_flight = std::min(in_flight, shape.stages);
    shape.shared_bytes = shape.ring + shape.stages * stage_bytes;
    return shape;
  }

  // Those that the busiest scheduler multiplies.
  [[nodiscard]] int tiles_in_turn() const { return strips * strip_stages * warp_tiles; }
};

}  // namespace nybble::cuda
