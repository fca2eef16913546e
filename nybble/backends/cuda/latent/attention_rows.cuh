// What latent attention's kernels share: where a token's rows are, and what their bytes mean.
#pragma once

#include <bit>
#include <cfloat>

#include "nybble/backends/cuda/attention/stored_codes.cuh"
#include "nybble/backends/cuda/latent/attention_launchers.h"
#include "nybble/backends/cuda/rotation.cuh"

namespace nybble::cuda {

constexpr LatentRow kRoundedRow{KvFormat::kFp8E4m3, kLatentColumns, kLatentPartColumns};
constexpr int kRoundedRotatedOffset = kRoundedRow.codes();
constexpr int kRoundedScalesOffset = kRoundedRow.scales_offset();
constexpr int kRotatedPart = kLatentParts - 1;

struct LatentParameters {
  LatentAttentionOp op;
  LatentAttentionOp::Arguments arguments;
  int row_bytes = op.shape.row().bytes();
  // Kernels divide by shifting. Without entries, no position has any and the second is not used.
  int ratio_shift = op.shape.ratio > 0 ? std::countr_zero(static_cast<unsigned>(op.shape.ratio)) : 31;
  int entry_page_shift = std::max(std::countr_zero(unsigned{kCompressedPageTokens}) - ratio_shift, 0);

  __device__ bool quantized() const { return is_quantized(op.shape.format); }
  __device__ const Bf16* query(int token, int head) const {
    return arguments.queries.row<Bf16>(token) + head * kLatentColumns;
  }
  __device__ Bf16* output(int token, int head) const {
    return arguments.output.row<Bf16>(token) + head * kLatentColumns;
  }
  __device__ float2 rotation_of(int pair, int position) const {
    return rotation(position, arguments.frequencies[pair]);
  }

  // Queries are multiplied as they come. This turns such a product into a score, in units of log2.
  __device__ float score_factor(float query_squares) const {
    return kLog2E * rsqrtf(query_squares + kLatentColumns * op.shape.norm_epsilon);
  }
};

// How far the search for a row has come. It takes two loads, which a kernel can spread over its rounds.
struct RowSearch {
  bool is_entry;
  int index;  // of an entry, or a position
  int page;
};

// The rows that LatentAttentionOp::row_taken() gives a token. Only choose() reads what a kernel wrote, and
// only if the token selects().
class TokenRows {
 public:
  __device__ TokenRows(const LatentParameters& parameters, int token)
      : parameters_(&parameters),
        token_(token),
        sequence_(parameters.arguments.batch.token_sequences[token]),
        position_(parameters.arguments.batch.positions[token]) {}

  __device__ int position() const { return position_; }
  __device__ bool selects() const {
    return parameters_->op.shape.indexed() && visible() > parameters_->op.top_k;
  }
  __device__ int count() const { return entries() + min(position_ + 1, parameters_->op.shape.window); }

  // Past the last row it finds that one again, so that a round holds nothing that was never written.
  __device__ RowSearch choose(int row) const {
    if (row >= entries()) return {false, position_ + min(row + 1 - count(), 0)};
    return {true, selects() ? parameters_->arguments.chosen.row<int32_t>(token_)[row] : row};
  }

  __device__ RowSearch find_page(RowSearch search) const {
    const PagedRows& rows = rows_of(search);
    search.page =
        rows.page_table[int64_t{sequence_} * rows.page_table_stride + (search.index >> shift_of(search))];
    return search;
  }

  __device__ const std::byte* address(RowSearch search) const {
    const int shift = shift_of(search);
    const int64_t slot = (int64_t{search.page} << shift) + (search.index & ((1 << shift) - 1));
    return rows_of(search).pages + slot * parameters_->row_bytes;
  }

 private:
  __device__ int visible() const { return (position_ + 1) >> parameters_->ratio_shift; }
  __device__ int entries() const { return selects() ? parameters_->op.top_k : visible(); }
  __device__ const PagedRows& rows_of(RowSearch search) const {
    return search.is_entry ? parameters_->arguments.cache.entries : parameters_->arguments.cache.window;
  }
  __device__ int shift_of(RowSearch search) const {
    return search.is_entry ? parameters_->entry_page_shift : std::countr_zero(unsigned{kPageTokens});
  }

  const LatentParameters* parameters_;
  int token_;
  int sequence_;
  int position_;
};

// Eight codes times their UE8M0 scale, as pairs of bf16. A row that is marked as NaN needs no care: so is its
// rotated part, which every score takes in.
__device__ inline uint4 expand_latent_codes(uint2 codes, uint32_t scale) {
  return scale_pairs(Fp8CacheCodes(KvFormat::kFp8E4m3).in_order(codes), scale * 0x00800080);
}

__device__ inline float add_squares(uint32_t pair, float sum) {
  const float2 values = unpack_bf16(pair);
  return fmaf(values.x, values.x, fmaf(values.y, values.y, sum));
}

__device__ inline uint32_t pack_bf16(float2 pair) { return pack_bf16(pair.x, pair.y); }

// A thread's share of one head's online softmax, in units of log2.
struct alignas(8) LatentTally {
  float anchor = -FLT_MAX;  // the greatest score so far
  float sum = 0;            // of 2^(score - anchor)

  // The sink is the first score, and has no row. One of the head's threads counts it.
  __device__ static LatentTally of_sink(float sink, bool counts) {
    return {at_least(sink * kLog2E, -FLT_MAX), counts ? 1.0F : 0.0F};
  }

  // Returns the factor for all that was weighted before.
  __device__ float raise_to(float score) {
    const float before = anchor;
    anchor = fmaxf(anchor, score);
    const float factor = fast_exp2(before - anchor);
    sum *= factor;
    return factor;
  }

  // The weights of two scores, as a pair of bf16.
  __device__ uint32_t weigh(float first, float second) {
    const float2 weights = {fast_exp2(first - anchor), fast_exp2(second - anchor)};
    sum += weights.x + weights.y;
    return pack_bf16(weights);
  }
};

// `sums` are tensor-core results, whose two rows get a factor each.
template <int kGroups>
__device__ void scale_heads(float (&sums)[kGroups][4], float2 factors) {
#pragma unroll
  for (int index = 0; index < 4 * kGroups; ++index)
    sums[index / 4][index % 4] *= index % 4 < 2 ? factors.x : factors.y;
}

}  // namespace nybble::cuda
