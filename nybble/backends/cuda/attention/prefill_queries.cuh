// Where a warp keeps its 16 query rows. Lane 4·g + t passes rows g and g + 8, and step() gives 16 columns as
// operand A.
#pragma once

#include "nybble/backends/cuda/attention/parameters.cuh"
#include "nybble/backends/cuda/ptx/mma.cuh"

namespace nybble::cuda {

template <int kHead>
class RegisterQueries {
 public:
  static constexpr int kSharedBytes = 0;

  __device__ RegisterQueries(const Bf16* const (&rows)[2], int dimension) {
    const auto pair = [&](int half, int first_column) {
      const int column = first_column + lane_index() % 4 * 2;
      return column < dimension ? *reinterpret_cast<const uint32_t*>(rows[half] + column) : 0;
    };
#pragma unroll
    for (int step = 0; step < kHead / 16; ++step) {
      steps_[step] = {pair(0, 16 * step), pair(1, 16 * step), pair(0, 16 * step + 8), pair(1, 16 * step + 8)};
    }
  }

  __device__ uint4 step(int index) const { return steps_[index]; }

 private:
  uint4 steps_[kHead / 16];
};

// They are at the start of shared memory, as wgmma reads them: in parts of 64 columns, each with a swizzled
// row of 128 bytes for each of the block's rows.
template <int kHead, int kBlockRows>
class SharedQueries {
 public:
  static constexpr int kPartBytes = kBlockRows * 128;
  static constexpr int kSharedBytes = kHead / 64 * kPartBytes;

  __device__ SharedQueries()
      : first_row_(rows_of(warp_index())), warpgroup_rows_(rows_of(warp_index() & ~3)) {}

  __device__ SharedQueries(const Bf16* const (&rows)[2], int dimension) : SharedQueries() {
    start_copy(rows, dimension);
  }

  // The caller must wait for it.
  __device__ void start_copy(const Bf16* const (&rows)[2], int dimension) const {
#pragma unroll
    for (int first_chunk = 0; first_chunk < kHead / 8; first_chunk += 4) {
      const int chunk = first_chunk + lane_index() % 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::copy_16_or_zero(first_row_ + first_chunk / 8 * kPartBytes +
                                 ptx::swizzled<128>(8 * half + lane_index() / 4, chunk % 8),
                             rows[half] + chunk * 8, chunk * 8 < dimension);
      }
    }
    ptx::commit_copies();
  }

  __device__ uint4 step(int index) const {
    return ptx::load_matrices(first_row_ + index / 4 * kPartBytes +
                              ptx::swizzled<128>(lane_index() % 16, 2 * index % 8 + lane_index() / 16));
  }

  __device__ ptx::SharedAddress warpgroup_rows() const { return warpgroup_rows_; }

 private:
  __device__ static ptx::SharedAddress rows_of(int warp) {
    return ptx::shared_address(dynamic_shared_memory()) + warp * kPrefillRows * 128;
  }

  ptx::SharedAddress first_row_;
  ptx::SharedAddress warpgroup_rows_;
};

}  // namespace nybble::cuda
