// The CPU's packed layout. A tile is 16 rows of one expert, interleaved so that each row has one 32-bit lane
// of a pair of vectors: products need no horizontal sums, and a tile is read once from start to end.
// A gated tile is 8 gate rows and then their 8 up rows. Rows that fill out the last tile are zero.
//
//   bf16   for each column:  8 × {row r, row r + 8}
//   FP8    for each 128 columns:  16 float32 scales, times kFp8ScaleFactor; then for each column, 16 codes
//   MXFP4  for each block:   16 scale bytes, then for each 8 columns, 16 rows × 4 bytes of codes
//   NVFP4  16 float32 global scales, then blocks as for MXFP4
//
// The AVX2 and AVX-512 files include this header, so it holds no functions: see vector_routines.h.
#pragma once

#include <cstdint>

namespace nybble::cpu {

constexpr int kTileRows = 16;
constexpr int kHalfTileRows = kTileRows / 2;
constexpr int kLaneBytes = 4;
constexpr int kLaneColumns = 8;                                   // of FP4 codes, in checkpoint order
constexpr int64_t kGroupBytes = int64_t{kTileRows} * kLaneBytes;  // of the codes of kLaneColumns columns
constexpr int64_t kFloatScaleBytes = kTileRows * sizeof(float);
constexpr int64_t kFp8ScaleColumns = 128;
constexpr float kFp8ScaleFactor = 256;  // E4M3's bits, read as fp16, are this much too small

}  // namespace nybble::cpu
