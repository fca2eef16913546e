// LatentStoreOp. A token has one block for its rows of the window and of `pending`, and another for the entry
// that it may complete. A thread takes four channels: four warps a LatentRow, and a fifth any index key.
#include <cfloat>

#include "nybble/backends/cuda/latent/index_transform.cuh"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/ptx/architecture.cuh"
#include "nybble/backends/cuda/ptx/async_copy.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

constexpr int kOwnChannels = 4;
constexpr int kRowThreads = kStoredDimension / kOwnChannels;
constexpr int kMostThreads = kRowThreads + kIndexDimension / kOwnChannels;
constexpr int kTokensAtOnce = 2 * kIndexedRatio;

enum class Work : uint8_t { kRows, kEntries, kBoth };

struct alignas(16) Channels {
  float values[kOwnChannels];

  __device__ static Channels load(const float* source) { return *reinterpret_cast<const Channels*>(source); }
};

// This thread's part of the norm and rotation that end every row, and of its way into the cache.
class RowEnd {
 public:
  // It may run before the previous kernel has finished.
  __device__ RowEnd(bool is_key, const float* norm, const float* frequencies, int position, uint8_t* row)
      : is_key_(is_key), row_(row), norm_(Channels::load(norm + channel())) {
    const int first_pair = (channel() - (size() - kStoredRotated)) / 2;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      turns_[pair] = first_pair < 0 ? float2{1, 0} : rotation(position, frequencies[first_pair + pair]);
    }
  }

  __device__ int size() const { return is_key_ ? kIndexDimension : kStoredDimension; }
  __device__ static int channel() { return threadIdx.x % kRowThreads * kOwnChannels; }

  // All of the block's threads that have not left call it, once.
  __device__ void store(const LatentShape& shape, Channels own) const {
    __shared__ float4 row_squares;
    float squares = 0;
#pragma unroll
    for (const float value : own.values) squares = fmaf(value, value, squares);
    squares = warp_sum(squares);
    if (!is_key_ && lane_index() == 0) (&row_squares.x)[threadIdx.x / 32] = squares;
    __syncthreads();
    if (!is_key_) squares = row_squares.x + row_squares.y + row_squares.z + row_squares.w;
    const float factor =
        rsqrtf(squares * (is_key_ ? 1.0F / kIndexDimension : 1.0F / kStoredDimension) + shape.norm_epsilon);
#pragma unroll
    for (int index = 0; index < kOwnChannels; ++index) own.values[index] *= factor * norm_.values[index];
    if (channel() >= size() - kStoredRotated) {
      turn_neighbours(own.values, turns_[0]);
      turn_neighbours(own.values + 2, turns_[1]);
    }
    if (is_key_) hadamard(own.values);
    if (!is_quantized(shape.format)) return store_unrounded(row_ + 2 * channel(), own);

    bool is_finite = true;
#pragma unroll
    for (const float value : own.values) is_finite &= isfinite(value);
    const bool row_is_finite = __syncthreads_and(is_key_ || is_finite) != 0;
    if (!is_key_) return row_is_finite ? store_row(own) : mark_as_nan(kRow.bytes());
    return __all_sync(kAllLanes, is_finite) != 0 ? store_key(own) : mark_as_nan(kKey.bytes());
  }

 private:
  static constexpr LatentRow kRow{KvFormat::kFp8E4m3, kStoredDimension, kStoredRotated};
  static constexpr IndexRow kKey{KvFormat::kFp8E4m3, kIndexDimension};

  __device__ static void store_unrounded(uint8_t* target, const Channels& own) {
    store_4_bf16(reinterpret_cast<Bf16*>(target), bit_cast<float4>(own));
  }

  struct Rounded {
    uint32_t codes;
    uint8_t scale;
  };

  template <class Stored, class Code, int kBits>
  __device__ static Rounded round(Channels own) {
#pragma unroll
    for (float& value : own.values) value = bound_kv_value(value);
    Rounded rounded{
        0, Stored::encode_scale(warp_max<Stored::kBlock / kOwnChannels>(greatest_magnitude(own.values)))};
#pragma unroll
    for (int index = 0; index < kOwnChannels; ++index)
      rounded.codes |= uint32_t{Code::encode(own.values[index] * inverse_step(rounded.scale))}
                       << kBits * index;
    return rounded;
  }

  __device__ void store_row(const Channels& own) const {
    constexpr int kCodes = kRow.codes();
    constexpr int kScales = kRow.scales_offset();
    const Rounded rounded = round<LatentRow, E4M3, 8>(own);
    if (channel() >= kCodes) return store_unrounded(row_ + kCodes + 2 * (channel() - kCodes), own);
    *reinterpret_cast<uint32_t*>(row_ + channel()) = rounded.codes;
    if (channel() % LatentRow::kBlock == 0) row_[kScales + channel() / LatentRow::kBlock] = rounded.scale;
  }

  __device__ void store_key(const Channels& own) const {
    constexpr int kScales = kKey.scales_offset();
    const Rounded rounded = round<IndexRow, E2M1, 4>(own);
    *reinterpret_cast<uint16_t*>(row_ + channel() / 2) = static_cast<uint16_t>(rounded.codes);
    if (channel() % IndexRow::kBlock == 0) row_[kScales + channel() / IndexRow::kBlock] = rounded.scale;
  }

  __device__ void mark_as_nan(int bytes) const {
    constexpr uint32_t kMarks = kKvNanMark * 0x01010101U;
    if (2 * channel() < bytes) *reinterpret_cast<uint2*>(row_ + 2 * channel()) = {kMarks, kMarks};
  }

  bool is_key_;
  uint8_t* row_;
  Channels norm_;
  float2 turns_[2];
};

__device__ void store_rows(const LatentShape& shape, const LatentStoreOp::Arguments& arguments, int token) {
  constexpr int kCopies = 4;  // for each thread, which is all of an indexed layer's row
  // Memory works while the block looks up its pages.
  ptx::prefetch_lines<true>(arguments.latent.row<float>(token), 4 * kStoredDimension);
  ptx::prefetch_lines<true>(arguments.compressor_inputs.row<float>(token), 4 * shape.pending_width());
  const int sequence = arguments.batch.token_sequences[token];
  const int position = arguments.batch.positions[token];
  const RowEnd end(false, arguments.norm, arguments.frequencies, position,
                   shape.window_row(arguments.cache, sequence, position));
  float* pending = shape.ratio > 0 ? shape.pending_row(arguments.cache, sequence, position) : nullptr;
  ptx::wait_for_previous_kernel();

  const Channels own = Channels::load(arguments.latent.row<float>(token) + RowEnd::channel());
  const auto column = [](int copy) -> int { return (copy * blockDim.x + threadIdx.x) * kOwnChannels; };
  Channels copies[kCopies];
#pragma unroll
  for (int copy = 0; copy < kCopies; ++copy) {
    if (column(copy) < shape.pending_width())
      copies[copy] = Channels::load(arguments.compressor_inputs.row<float>(token) + column(copy));
  }
#pragma unroll
  for (int copy = 0; copy < kCopies; ++copy) {
    if (column(copy) < shape.pending_width())
      *reinterpret_cast<Channels*>(pending + column(copy)) = copies[copy];
  }
  if (threadIdx.x < kRowThreads) end.store(shape, own);
}

// The softmax-weighted sum of one channel, over a few tokens at a time.
class GatedSum {
 public:
  __device__ void add(const float (&values)[kTokensAtOnce], const float (&gates)[kTokensAtOnce]) {
    const float before = largest_;
#pragma unroll
    for (const float gate : gates) largest_ = fmaxf(largest_, gate);
    const float shrink = fast_exp2((before - largest_) * kLog2E);
    sum_ *= shrink;
    total_ *= shrink;
#pragma unroll
    for (int index = 0; index < kTokensAtOnce; ++index) {
      const float weight = fast_exp2((gates[index] - largest_) * kLog2E);
      sum_ = fmaf(weight, values[index], sum_);
      total_ += weight;
    }
  }

  __device__ float result() const { return __fdividef(sum_, total_); }

 private:
  float largest_ = -FLT_MAX;
  float sum_ = 0;
  float total_ = 0;
};

__device__ void store_entry(const LatentShape& shape, const LatentStoreOp::Arguments& arguments, int token) {
  __shared__ const float* inputs[kCompressedPageTokens];
  const int last = arguments.batch.positions[token];
  if (((last + 1) & (shape.ratio - 1)) != 0) return;
  const int sequence = arguments.batch.token_sequences[token];
  const int count = min(shape.pending_tokens(), last + 1);
  const int first = last + 1 - count;
  const int earlier = max(count - 1 - (token - arguments.batch.run_starts[sequence]), 0);  // than this run
  static_assert(kCompressedPageTokens <= kRowThreads);
  if (const int index = threadIdx.x; index < count) {
    inputs[index] = index < earlier ? shape.pending_row(arguments.cache, sequence, first + index)
                                    : arguments.compressor_inputs.row<float>(token + 1 - count + index);
  }

  const bool is_key = threadIdx.x >= kRowThreads;
  const LatentStoreOp::Compressor& compressor = is_key ? arguments.index_keys : arguments.entries;
  const int entry = last / shape.ratio;
  const RowEnd end(is_key, compressor.norm, arguments.frequencies, entry * shape.ratio,
                   is_key ? shape.index_key(arguments.cache, sequence, entry)
                          : shape.entry_row(arguments.cache, sequence, entry));
  const int width = shape.compressor_width(end.size());
  __syncthreads();
  // While decoding, these were last used a step ago, and have left L2.
  if (earlier > 0) {
    for (int index = 0; index < earlier; ++index)
      ptx::prefetch_lines<true>(inputs[index], 4 * shape.pending_width());
    if (is_key) ptx::prefetch_lines<false>(compressor.position_bias, 4 * shape.ratio * width);
    ptx::prefetch_lines<true>(arguments.entries.position_bias,
                              4 * shape.ratio * shape.compressor_width(kStoredDimension));
  }
  ptx::wait_for_previous_kernel();

  GatedSum sums[kOwnChannels];
  const int first_column = is_key ? shape.first_index_column() : 0;
#pragma unroll 1
  for (int start = 0; start < count; start += kTokensAtOnce) {
    float values[kOwnChannels][kTokensAtOnce];
    float gates[kOwnChannels][kTokensAtOnce];
#pragma unroll
    for (int offset = 0; offset < kTokensAtOnce; ++offset) {
      // Tokens past the end repeat the last, with no weight. With no branch, the loads overlap.
      const int index = min(start + offset, count - 1);
      const int column = RowEnd::channel() + (index >= count - shape.ratio ? width - end.size() : 0);
      const float* own = inputs[index] + first_column + column;
      __builtin_assume(__isGlobal(own));
      const Channels value = Channels::load(own);
      const Channels gate = Channels::load(own + width);
      const Channels bias =
          Channels::load(compressor.position_bias + (index & (shape.ratio - 1)) * width + column);
      const float absence = start + offset < count ? 0 : -INFINITY;
#pragma unroll
      for (int channel = 0; channel < kOwnChannels; ++channel) {
        values[channel][offset] = value.values[channel];
        gates[channel][offset] = gate.values[channel] + bias.values[channel] + absence;
      }
    }
#pragma unroll
    for (int channel = 0; channel < kOwnChannels; ++channel)
      sums[channel].add(values[channel], gates[channel]);
  }
  end.store(shape, {sums[0].result(), sums[1].result(), sums[2].result(), sums[3].result()});
}

// An entry's block follows its tokens' closely, and so finds their inputs in L2. Except on Hopper, a third
// block on a multiprocessor would make registers spill.
__global__ void __launch_bounds__(kMostThreads, kCompiledCapability == 90 ? 3 : 2)
    store_latent(const __grid_constant__ LatentShape shape,
                 const __grid_constant__ LatentStoreOp::Arguments arguments, Work work) {
  ptx::let_next_kernel_start();
  const int token = work == Work::kBoth ? blockIdx.x / 2 : blockIdx.x;
  if (work == Work::kRows || (work == Work::kBoth && blockIdx.x % 2 == 0))
    return store_rows(shape, arguments, token);
  store_entry(shape, arguments, token);
  // Even if no token completes an entry, this launch must not end before the one ahead of it.
  if (token == 0) ptx::wait_for_previous_kernel();
}

}  // namespace

void launch_latent_store(const LatentStoreOp& op, const LatentStoreOp::Arguments& arguments,
                         const LaunchContext& context) {
  const auto launch_for = [&](Work work) {
    launch(store_latent,
           {dim3(arguments.tokens() * (work == Work::kBoth ? 2 : 1)),
            op.shape.indexed() ? kMostThreads : kRowThreads},
           context, op.shape, arguments, work);
  };
  if (op.shape.ratio > 0 && !arguments.chained()) return launch_for(Work::kBoth);
  launch_for(Work::kRows);
  if (op.shape.ratio > 0) launch_for(Work::kEntries);
}

}  // namespace nybble::cuda
