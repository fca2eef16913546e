// A linear layer on Hopper's wgmma, for which the tensor memory accelerator copies boxes of both operands. An
// item has half the rows of the pipeline's, so that few tokens fill the GPU, and up to twice its tokens, so
// that many expand each weight half as often.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/product/cost.h"
#include "nybble/backends/cuda/product/transpose.cuh"
#include "nybble/backends/cuda/ptx/barrier.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/ptx/wgmma.cuh"
#include "nybble/backends/cuda/tensor_map.h"
#include "nybble/backends/cuda/weights/wgmma_tile.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = (kBoxStrips + 4) * 32;  // registers change hands by warpgroups

struct Parameters {
  CUtensorMap tile_map;
  CUtensorMap input_map;  // [tokens][groups][columns]
  WeightView weight;
  OutputView output;
  BoxedShape shape;
  int tokens;
  int group_strips;
  bool wide_stores;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Item {
  int first_strip;
  int first_token;
};

// A stage has its tiles' input, and then their weights. One warp copies, and one more for each strip
// multiplies.
template <class Tile, int kTokens>
class BoxedProduct {
 public:
  // A barrier must follow.
  __device__ explicit BoxedProduct(const Parameters& parameters)
      : parameters_(parameters), shape_(parameters.shape) {
    if (threadIdx.x >= shape_.stages) return;
    shared().filled[threadIdx.x].initialize(1);
    shared().emptied[threadIdx.x].initialize(kBoxStrips);
    ptx::fence_async_proxy();
  }

  template <class Use>
  __device__ void for_each_item(Use use) const {
#pragma unroll 1
    for (int index = blockIdx.x; index < shape_.items(); index += gridDim.x) use(item_at(index));
  }

  // One thread.
  __device__ void copy() {
    const int ahead = min(shape_.stages, steps());
    const Item first = item_at(blockIdx.x);
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) copy_weights(first, step, step);
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    int prefetched = ahead;
    for_each_item([&](Item item) {
      const int group = item.first_strip / parameters_.group_strips;
#pragma unroll 1
      for (int step = 0; step < steps(); ++step, --prefetched, cursor_.advance(shape_.stages)) {
        if (prefetched <= 0) {
          shared().emptied[cursor_.slot].wait(cursor_.lap ^ 1);
          copy_weights(item, step, cursor_.slot);
        }
        copy_input(item.first_token, group, step);
      }
    });
  }

  __device__ __forceinline__ void multiply_and_store(Item item) {
    const int strip = item.first_strip + warp_index();
    const RowPairWriter<Element> writer(parameters_.weight, 0, strip);
    Sums sums;
#pragma unroll
    for (auto& part : sums) ptx::clear(part);
    int earlier_slot = -1;
#pragma unroll 1
    for (int step = 0; step < steps(); ++step, cursor_.advance(shape_.stages)) {
      shared().filled[cursor_.slot].wait(cursor_.lap);
      multiply_half_stage(0, sums);
      release(earlier_slot);
      multiply_half_stage(1, sums);
      earlier_slot = cursor_.slot;
    }
    ptx::wgmma_wait<0>();
    release(earlier_slot);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      ptx::pin<kPartTokens / 8>(sums[part]);
      store(writer, strip, item.first_token + part * kPartTokens, sums[part]);
    }
  }

 private:
  using Element = typename Tile::Element;
  static constexpr int kPartTokens = kTokens < 128 ? kTokens : 128;  // of one wgmma
  static constexpr int kParts = kTokens / kPartTokens;
  using Sums = float[kParts][16][4];

  static constexpr int kStageTiles = BoxedShape::stage_tiles(Tile::kFormat, kTokens);
  static constexpr int kStageBytes = BoxedShape::stage_bytes(Tile::kFormat, kTokens);
  static constexpr int kTileBytes = tile_bytes(Tile::kFormat);
  static constexpr int kInputBytes = kTokens * kInputTileBytes;
  static constexpr int kWeights = kStageTiles * kInputBytes;

  struct Shared {
    uint4 transposed[kBoxStrips][2][32];
    ptx::Barrier filled[kMostBoxedStages];
    ptx::Barrier emptied[kMostBoxedStages];
  };
  static_assert(sizeof(Shared) <= kBoxedStaticBytes);

  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }
  __device__ static std::byte* stage(int slot) { return dynamic_shared_memory() + slot * kStageBytes; }
  __device__ int steps() const { return ceil_div(parameters_.weight.geometry.tiles, kStageTiles); }

  __device__ Item item_at(int index) const {
    constexpr int kBandTokens = 2048;
    const auto [tile, strip_group] =
        place_in_band(index, shape_.token_tiles, shape_.strip_groups, kBandTokens / kTokens);
    return {strip_group * kBoxStrips, tile * kTokens};
  }

  __device__ void copy_weights(Item item, int step, int slot) const {
    ptx::Barrier& filled = shared().filled[slot];
    filled.arrive_expecting(kStageTiles * (kInputBytes + kBoxStrips * kTileBytes));
#pragma unroll
    for (int tile = 0; tile < kStageTiles; ++tile) {
      ptx::copy_box(ptx::shared_address(stage(slot)) + kWeights + tile * kBoxStrips * kTileBytes,
                    &parameters_.tile_map,
                    {(step * kStageTiles + tile) * (kTileBytes / 8), item.first_strip, 0}, filled);
    }
  }

  __device__ void copy_input(int first_token, int group, int step) const {
#pragma unroll
    for (int tile = 0; tile < kStageTiles; ++tile) {
      ptx::copy_box(ptx::shared_address(stage(cursor_.slot)) + tile * kInputBytes, &parameters_.input_map,
                    {(step * kStageTiles + tile) * kTileColumns, group, first_token},
                    shared().filled[cursor_.slot]);
    }
  }

  // It returns once the products of the half before this one have finished.
  __device__ __forceinline__ void multiply_half_stage(int half, Sums& sums) const {
    constexpr int kSteps = 2 * kStageTiles;
    const int tile = half * kSteps / 4;
    const int first_step = half * kSteps % 4;
    const WgmmaTile<Tile> weights(stage(cursor_.slot) + kWeights +
                                  (tile * kBoxStrips + warp_index()) * kTileBytes);
    const ptx::SharedAddress input = ptx::shared_address(stage(cursor_.slot)) + tile * kInputBytes;
    uint4 steps[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      steps[step] = ptx::pinned(weights.step(first_step + step, parameters_.weight));
    if constexpr (kSplitsInput<Tile>) {  // which wgmma cannot do
#pragma unroll
      for (int index = 0; index < kSteps * kTokens / 8; ++index) {
        const int step = index % kSteps;
        const int group = index / kSteps;
        const uint4 pairs = ptx::load_matrices(
            input + ptx::swizzled<kInputTileBytes>(group * 8 + lane_index() % 8,
                                                   2 * (first_step + step) + lane_index() / 8 % 2));
        multiply_step<Tile>(sums[0][group], steps[step], pairs.x, pairs.y);
      }
    } else {
      ptx::wgmma_fence();
#pragma unroll
      for (int index = 0; index < kSteps * kParts; ++index) {
        const int step = index / kParts;
        const int part = index % kParts;
        ptx::Wgmma<kPartTokens>::template add<Element>(sums[part], steps[step],
                                                       ptx::input_descriptor(input) +
                                                           part * kPartTokens * kInputTileBytes / 16 +
                                                           2 * (first_step + step));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
    }
  }

  __device__ static void release(int slot) { shared().emptied[max(slot, 0)].arrive_as_warp(slot >= 0); }

  __device__ __forceinline__ void store(const RowPairWriter<Element>& writer, int strip, int first_token,
                                        const float (&sums)[16][4]) const {
    const OutputView& output = parameters_.output;
    const int tokens = min(kPartTokens, parameters_.tokens - first_token);
    const int outputs = parameters_.weight.geometry.outputs;
    if (!parameters_.wide_stores) {
      StripGeometry plain = parameters_.weight.geometry;
      plain.gated = false;
      return writer.store_tokens(plain, {}, output, first_token, tokens,
                                 reinterpret_cast<const float(&)[kPartTokens / 8][4]>(sums));
    }
    const int column = strip * kStripRows + lane_index() % 2 * 8;
    Element* row =
        static_cast<Element*>(output.data) + (first_token + lane_index() / 2) * output.row_stride + column;
#pragma unroll
    for (int group = 0; group < kPartTokens / 8; group += 2, row += 16 * output.row_stride) {
      const auto pair = [&](int index, int half) {
        const RowFinish finish = writer.finish(half);
        return pack<Element>(finish(sums[index][2 * half]), finish(sums[index][2 * half + 1]));
      };
      const uint4 columns =
          columns_of_token<2>({pair(group, 0), pair(group, 1), pair(group + 1, 0), pair(group + 1, 1)},
                              shared().transposed[warp_index()][group / 2 % 2]);
      if (group * 8 + lane_index() / 2 < tokens && column < outputs) *reinterpret_cast<uint4*>(row) = columns;
    }
  }

  const Parameters& parameters_;
  const BoxedShape& shape_;
  ptx::RingCursor cursor_;
};

#endif

template <class Tile, int kTokens>
__global__ void __launch_bounds__(kThreads, 1)
    boxed_linear_kernel(const __grid_constant__ Parameters parameters) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (threadIdx.x == kBoxStrips * 32) {
    ptx::prefetch_tensor_map(&parameters.tile_map);
    ptx::prefetch_tensor_map(&parameters.input_map);
  }
  BoxedProduct<Tile, kTokens> product(parameters);
  __syncthreads();
  if (warp_index() < kBoxStrips) {
    ptx::grow_registers<224>();
    // Its stores follow the input's arrival, and so the wait.
    product.for_each_item([&](Item item) { product.multiply_and_store(item); });
  } else {
    ptx::shrink_registers<56>();
    if (threadIdx.x == kBoxStrips * 32) product.copy();
  }
#endif
}

// The rare tiles that take mma.sync have no registers for more tokens.
template <class Tile>
constexpr int kMostTileTokens = kSplitsInput<Tile> ? 64 : kMostBoxTokens;

template <class Tile, int kTokens = kFewestBoxTokens>
void launch_kernel(const Parameters& parameters, const LaunchContext& context) {
  const BoxedShape& shape = parameters.shape;
  if constexpr (kTokens < kMostTileTokens<Tile>) {
    if (shape.tile_tokens > kTokens) return launch_kernel<Tile, 2 * kTokens>(parameters, context);
  }
  launch(boxed_linear_kernel<Tile, kTokens>,
         {dim3(std::min(shape.items(), context.device->processors)), kThreads,
          shape.stages * BoxedShape::stage_bytes(Tile::kFormat, kTokens)},
         context, parameters);
}

}  // namespace

void launch_boxed_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                         const LaunchContext& context) {
  const MatrixView& input = arguments.input;
  with_tile_type(arguments.weight, input.dtype, [&]<class Tile>(Tile) {
    if constexpr (Tile::kFormat != WeightFormat::kFp8) {
      const BoxedShape shape =
          plan_boxes(op.weight, input.rows, *context.device, kMostTileTokens<Tile>).shape;
      launch_kernel<Tile>(
          {map_tiles(arguments.weight, tile_bytes(Tile::kFormat), kBoxStrips),
           map_input(input, op.groups, shape.tile_tokens), WeightView::of(arguments.weight, input.dtype),
           OutputView::of(arguments.output), shape, static_cast<int>(input.rows), group_strips(op),
           takes_wide_stores(arguments.output)},
          context);
    }
  });
}

}  // namespace nybble::cuda
