// A linear layer for a few tokens, as a spread product. After a norm, each block forms the input for itself,
// and applies the norm's factors to its sums. One more block for each token then writes the norm's results.
#include "nybble/backends/cuda/linear/launchers.h"
#include "nybble/backends/cuda/product/operands.cuh"
#include "nybble/backends/cuda/product/spread_ring.cuh"
#include "nybble/backends/cuda/rowwise/norm_row.cuh"

namespace nybble::cuda {
namespace {

struct Parameters : ProductOperands {
  SpreadShape shape;
  int tokens;
  int blocks;  // that multiply, for each tile of tokens
  IdlePrefetch ahead;
  AddNormOp norm;
  AddNormOp::Arguments norm_arguments;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Some warps take each token, and a thread eight of its columns at a time. The notes have those warps' sums
// of squares.
class NormedInput {
 public:
  // A barrier must follow.
  __device__ static void clear_squares() {
    static_assert(kSpreadNotes + kMostSpreadTokens * kSpreadRowBytes <= kSpreadResults);
    if (threadIdx.x < kMostSpreadTokens * kSpreadMultipliers)
      in_shared<float>(squares_of(0) + threadIdx.x * 4) = 0;
  }

  __device__ static ptx::SharedAddress squares_of(int token) {
    return spread_memory(kSpreadNotes) + token * kSpreadRowBytes;
  }

  // It may run before the previous kernel has finished.
  __device__ NormedInput(const Parameters& parameters, int first_token, int tokens)
      : row_(parameters.norm, parameters.norm_arguments), columns_(parameters.weight.geometry.columns) {
    const int warps = min(quotient(loading_threads() / 32, tokens), kSpreadMultipliers);
    const int token = quotient(threadIdx.x / 32, warps);
    const int thread = threadIdx.x - token * warps * 32;
    step_ = warps * 32 * 8;
    column_ = token < tokens ? thread * 8 : columns_;
    residual_ = parameters.norm_arguments.residual.row<float>(first_token + token);
    update_ = parameters.norm_arguments.update.row<Bf16>(first_token + token);
    target_ = spread_memory(parameters.shape.input) + token * parameters.shape.row_bytes;
    note_ = squares_of(token) + thread / 32 * 4;
    settle(step_, column_, residual_, update_, target_, note_);
    const int padding = columns_ + column_;
    if (token < tokens && padding < parameters.weight.geometry.tiles * kTileColumns)
      in_shared<uint4>(target_ + padding * 2) = {};
    has_columns_ = __any_sync(kAllLanes, column_ < columns_) != 0;
    if (column_ < columns_) weights_ = row_.weights(column_);
  }

  __device__ void load() {
    __builtin_assume(__isGlobal(residual_));
    __builtin_assume(__isGlobal(update_));
#pragma unroll 1
    while (column_ < columns_) {
      const EightFloats sums = row_.sums(residual_, update_, column_);
      in_shared<uint4>(target_ + column_ * 2) = sums.times(weights_).as_bf16();
      squares_ += sums.sum_of_squares();
      column_ += step_;
      if (column_ < columns_) weights_ = row_.weights(column_);
    }
  }

  // Apart, so that other warps start multiplying meanwhile.
  __device__ void note_squares() const {
    if (!has_columns_) return;
    const float total = warp_sum(squares_);
    if (lane_index() == 0) in_shared<float>(note_) = total;
  }

  __device__ float factor(ptx::SharedAddress squares) const { return row_.factor(total_at(squares)); }

 private:
  NormRow row_;
  int columns_;
  int step_;
  int column_;
  const float* residual_;
  const Bf16* update_;
  ptx::SharedAddress target_;
  ptx::SharedAddress note_;
  EightFloats weights_;
  float squares_ = 0;
  bool has_columns_;
};

// The loading warps' work.
template <class Tile, bool kNorms>
__device__ void multiply_strips(const Parameters& parameters, int first_strip, int strips, int first_token,
                                int tokens) {
  const WeightView& weight = parameters.weight;
  const SpreadShape& shape = parameters.shape;
  const int results = strips * shape.tokens;
  const int result = threadIdx.x / kStripRows;
  const bool warp_finishes = threadIdx.x / 32 * 32 < results * kStripRows;
  const int strip = quotient(result, shape.tokens);
  const int token = result - strip * shape.tokens;
  const RowPlace place = own_row(first_strip + strip);
  const int column = weight.geometry.output_of(place);
  const RowFinish finish = warp_finishes ? weight.row_finish(0, place) : RowFinish{};
  const bool stores = result < results && token < tokens && column < weight.geometry.outputs &&
                      !(weight.geometry.gated && place.half == 1);
  const OutputPlace<typename Tile::Element> output(parameters.output, first_token + token, column, stores);
  ptx::SharedAddress sums = sums_address(min(result, results - 1), threadIdx.x % kStripRows);
  ptx::SharedAddress squares = NormedInput::squares_of(token);
  int threads = loading_threads();
  settle(sums, squares, threads);
  SpreadMultiplier<Tile> multiplier(weight, shape, strips);
  auto input = [&] {
    if constexpr (kNorms) {
      return NormedInput(parameters, first_token, tokens);
    } else {
      return PlainInput(shape, weight.geometry, parameters.input + first_token * parameters.input_stride,
                        parameters.input_stride, tokens);
    }
  }();
  ptx::wait_for_previous_kernel();

  input.load();
  meet<SpreadMeeting::kInput>(threads);
  if constexpr (kNorms) input.note_squares();
  multiplier.multiply([](int /*strip*/) { return 0; });
  meet<SpreadMeeting::kSums>(threads);
  if (!warp_finishes) return;
  float value = total_at(sums);
  if constexpr (kNorms) value *= input.factor(squares);
  value = finish(value);
  output.store(weight.geometry.gated ? activated_with_up(parameters.activation, value) : value);
}

#endif

template <class Tile, bool kNorms>
__global__ void spread_linear_kernel(const __grid_constant__ Parameters parameters) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const WeightView& weight = parameters.weight;
  const SpreadShape& shape = parameters.shape;
  const int first_token = blockIdx.y * shape.tokens;
  const int tokens = min(shape.tokens, parameters.tokens - first_token);
  ptx::let_next_kernel_start();
  if (const int token = blockIdx.x - parameters.blocks; kNorms && token >= 0) {
    const NormRow row(parameters.norm, parameters.norm_arguments);
    row.prefetch_weights();
    ptx::wait_for_previous_kernel();
    if (token < tokens) row.write(first_token + token);
    return;
  }
  if (only_takes_room()) return;
  if (kNorms) NormedInput::clear_squares();
  initialize_ring(shape);
  const int first_strip = blockIdx.x * shape.strips;
  const int strips = min(shape.strips, weight.geometry.strips - first_strip);
  if (!copies_weights())
    return multiply_strips<Tile, kNorms>(parameters, first_strip, strips, first_token, tokens);
  copy_strips<Tile::kFormat>(shape, weight.geometry.strip_bytes, strips,
                             weight.strip(0, first_strip + lane_index()), {.ahead = parameters.ahead});
#endif
}

}  // namespace

template <bool kNorms>
void launch_spread_linear(const LinearOp& op, const LinearOp::Arguments& arguments,
                          const LaunchContext& context) {
  constexpr double kIdleMicroseconds = 4;
  const DeviceDescription& device = *context.device;
  const auto tokens = static_cast<int>(arguments.tokens());
  const SpreadLinearShape shape = SpreadLinearShape::of(op, tokens, kNorms, device);
  const Parameters parameters{
      ProductOperands::of(arguments.weight, arguments.input, arguments.output, op.activation),
      shape.block,
      tokens,
      shape.blocks,
      IdlePrefetch::of(kIdleMicroseconds, shape.blocks * shape.token_tiles, device),
      op.norm.value_or(AddNormOp{}),
      arguments.norm};
  with_tile_type(arguments.weight, arguments.input.dtype, [&]<class Tile>(Tile) {
    if constexpr (!kNorms || std::is_same_v<typename Tile::Element, Bf16>) {
      const auto kernel = spread_linear_kernel<Tile, kNorms>;
      // A narrow weight's blocks must fit beside the lone blocks of the product before.
      const int threads =
          takes_a_processor_each(shape.blocks, device) ? lone_block_threads(kernel) : kSpreadThreads;
      const dim3 blocks(shape.blocks + (kNorms ? shape.block.tokens : 0), shape.token_tiles);
      launch(kernel, {blocks, threads, shape.shared_bytes}, context, parameters);
    }
  });
}

template void launch_spread_linear<false>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);
template void launch_spread_linear<true>(const LinearOp&, const LinearOp::Arguments&, const LaunchContext&);

}  // namespace nybble::cuda
