#include <algorithm>
#include <array>
#include <limits>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

static_assert(kTokensPerPage == kPageTokens);

// A pass takes queries that read the same KV head: a slice of one token's group, or where groups are small,
// the whole groups of consecutive tokens.
struct PassShape {
  explicit PassShape(int group)
      : slices(ceil_div(group, kQueriesPerPass)),
        heads(ceil_div(group, slices)),
        tokens(std::max(1, kQueriesPerPass / group)) {}

  int slices;  // of a group
  int heads;   // in a slice
  int tokens;
};

PagedHead paged_head(const HeadShape& heads, const AttentionOp::Arguments& arguments, int64_t sequence,
                     int kv_head) {
  const int64_t offset = int64_t{kv_head} * kPageTokens * heads.dimension;
  return {.keys = static_cast<const uint16_t*>(arguments.cache.keys) + offset,
          .values = static_cast<const uint16_t*>(arguments.cache.values) + offset,
          .pages = arguments.batch.page_table + sequence * arguments.batch.page_table_stride,
          .page_stride = kPageTokens * heads.kv_width(),
          .dimension = heads.dimension};
}

void run_pass(const AttentionOp& op, const AttentionOp::Arguments& arguments, int kv_head, int first_token,
              int slice) {
  const RaggedBatch& batch = arguments.batch;
  const PassShape shape(op.heads.group());
  const int sequence = batch.token_sequences[first_token];
  if ((first_token - batch.run_starts[sequence]) % shape.tokens != 0)
    return;  // an earlier token's pass has it
  const int end_token = std::min(first_token + shape.tokens, batch.run_starts[sequence + 1]);
  const int first_head = kv_head * op.heads.group() + slice * shape.heads;
  const int end_head = std::min(first_head + shape.heads, (kv_head + 1) * op.heads.group());

  std::array<AttentionQuery, kQueriesPerPass> queries;
  int count = 0;
  for (int token = first_token; token < end_token; ++token) {
    for (int64_t head = first_head; head < end_head; ++head) {
      queries[count++] = {.query = arguments.queries.row<float>(token) + head * op.heads.dimension,
                          .output = arguments.output.row<float>(token) + head * op.heads.dimension,
                          .first_key = op.first_visible_key(batch.positions[token]),
                          .last_key = batch.positions[token],
                          .sink = arguments.sinks != nullptr ? arguments.sinks[head]
                                                             : -std::numeric_limits<float>::infinity()};
    }
  }
  attend(queries.data(), count, paged_head(op.heads, arguments, sequence, kv_head), op.scale);
}

Assessment assess(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr int64_t kTypicalContext = 1024;
  const int64_t keys = op.window > 0 ? op.window : kTypicalContext;
  Assessment assessment{.microseconds = roofline_microseconds(
                            device, 4.0 * static_cast<double>(keys * op.heads.kv_width()),
                            4.0 * static_cast<double>(tokens * keys * op.heads.query_width())),
                        .precision = "float32, bf16 KV cache"};
  assessment.reject_unless(op.heads.dimension % 8 == 0 && op.heads.dimension <= kMaxHeadDimension,
                           "the head dimension must be a multiple of 8 up to ", kMaxHeadDimension, ", not ",
                           op.heads.dimension);
  return assessment;
}

void launch(const AttentionOp& op, const AttentionOp::Arguments& arguments, const LaunchContext&) {
  const int64_t slices = PassShape(op.heads.group()).slices;
  const int64_t passes_per_head = arguments.tokens() * slices;
  const int64_t passes = op.heads.kv_heads * passes_per_head;
  constexpr int64_t kTasksPerThread = 32;  // many, because later tokens take longer
  parallel_for(passes, ceil_div(passes, kTasksPerThread * thread_count()), [&](int64_t begin, int64_t end) {
    for (int64_t pass = begin; pass < end; ++pass) {
      run_pass(op, arguments, static_cast<int>(pass / passes_per_head),
               static_cast<int>(pass % passes_per_head / slices), static_cast<int>(pass % slices));
    }
  });
}

}  // namespace

Kernel<AttentionOp> attention_kernel() {
  return {"avx2_attention", Backend::kCpu, {Feature::kAvx2}, assess, launch};
}

}  // namespace nybble::cpu
