// Reads rows out of a packed bf16 table: one thread for each pair of columns.
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"
#include "nybble/backends/cuda/rowwise/launchers.h"
#include "nybble/backends/cuda/weights/weight_view.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    embedding_kernel(WeightView table, const EmbeddingOp::Arguments arguments, float multiplier, int copies) {
  const int64_t token = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 2;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (column >= table.geometry.columns) return;
  const RowPlace place = table.geometry.place_of(arguments.row_of(token));
  const std::byte* tile =
      table.strip(0, place.strip) + column / kTileColumns * tile_bytes(WeightFormat::kBFloat16);
  const float2 pair = unpack_bf16(
      *reinterpret_cast<const uint32_t*>(tile + bf16_pair_offset(place, column % kTileColumns / 2)));
  const float2 scaled{pair.x * multiplier, pair.y * multiplier};
  for (int copy = 0; copy < copies; ++copy) {
    const int target = copy * table.geometry.columns + column;
    if (arguments.output.dtype == DType::kFloat32) {
      *reinterpret_cast<float2*>(arguments.output.row<float>(token) + target) = scaled;
    } else {
      *reinterpret_cast<uint32_t*>(arguments.output.row<Bf16>(token) + target) =
          pack_bf16(scaled.x, scaled.y);
    }
  }
}

}  // namespace

void launch_embedding(const EmbeddingOp& op, const EmbeddingOp::Arguments& arguments,
                      const LaunchContext& context) {
  launch(embedding_kernel, {dim3(arguments.tokens(), ceil_div(op.table.columns, 2 * kThreads)), kThreads},
         context, WeightView::of(arguments.table), arguments, op.multiplier, op.copies);
}

}  // namespace nybble::cuda
