#include <algorithm>
#include <array>
#include <limits>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/core/parallel_for.h"
#include "nybble/formats/code_values.h"

namespace nybble::cpu {
namespace {

static_assert(kTokensPerPage == kPageTokens && kNanMark == kKvNanMark);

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

CacheCodes codes_of(KvFormat format) {
  if (!is_quantized(format)) return CacheCodes::kBFloat16;
  if (code_bits(format) == 4) return CacheCodes::kE2m1;
  return format == KvFormat::kFp8E5m2 ? CacheCodes::kE5m2 : CacheCodes::kE4m3;
}

PagedHead paged_head(const AttentionOp& op, const AttentionOp::Arguments& arguments, int sequence,
                     int kv_head) {
  const KvLayout layout(op.kv_format, op.heads);
  return {.keys = layout.row(arguments.cache.keys, 0, kv_head, 0).codes,
          .values = layout.row(arguments.cache.values, 0, kv_head, 0).codes,
          .pages = arguments.batch.pages_of(sequence),
          .page_bytes = layout.page_bytes(),
          .format = {codes_of(op.kv_format), op.heads.dimension, layout.row_bytes, layout.row_scales,
                     (op.kv_format == KvFormat::kNvfp4 ? code_values<E4M3>() : code_values<UE8M0>()).data()},
          .value_scale = arguments.cache.scales.values};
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
      const float* query = arguments.queries.row<float>(token) + head * op.heads.query_stride();
      queries[count++] = {.query = query,
                          .gate = op.heads.gated ? query + op.heads.dimension : nullptr,
                          .output = arguments.output.row<float>(token) + head * op.heads.dimension,
                          .first_key = op.first_visible_key(batch.positions[token]),
                          .last_key = batch.positions[token],
                          .sink = arguments.sinks != nullptr ? arguments.sinks[head]
                                                             : -std::numeric_limits<float>::infinity()};
    }
  }
  attend(queries.data(), count, paged_head(op, arguments, sequence, kv_head),
         op.scale * arguments.cache.scales.keys);
}

Assessment assess(const AttentionOp& op, int64_t tokens, const DeviceDescription& device) {
  constexpr int64_t kTypicalContext = 1024;
  const int64_t keys = op.window > 0 ? op.window : kTypicalContext;
  Assessment assessment{.microseconds = roofline_microseconds(
                            device, 4.0 * static_cast<double>(keys * op.heads.kv_width()),
                            4.0 * static_cast<double>(tokens * keys * op.heads.query_width())),
                        .precision = "float32"};
  assessment.reject_unless(op.heads.dimension % 8 == 0 && op.heads.dimension <= kMaxHeadDimension,
                           "the head dimension must be a multiple of 8 up to ", kMaxHeadDimension, ", not ",
                           op.heads.dimension);
  return assessment;
}

void launch(const AttentionOp& op, const AttentionOp::Arguments& arguments, const LaunchContext& context) {
  if (op.rope) launch_rope(*op.rope, arguments.rope, context);
  const int64_t slices = PassShape(op.heads.group()).slices;
  const int64_t passes_per_head = arguments.tokens() * slices;
  const int64_t passes = op.heads.kv_heads * passes_per_head;
  constexpr int64_t kTasksPerThread = 32;  // many, because later tokens take longer
  parallel_for(passes, ceil_div(passes, kTasksPerThread * thread_count()), [&](int64_t begin, int64_t end) {
    for (int64_t pass = begin; pass < end; ++pass) {
      run_pass(op, arguments, static_cast<int>(pass / passes_per_head),
               arguments.first_token() + static_cast<int>(pass % passes_per_head / slices),
               static_cast<int>(pass % slices));
    }
  });
}

}  // namespace

Kernel<AttentionOp> attention_kernel() {
  return {"avx2_attention", Backend::kCpu, {Feature::kAvx2}, assess, launch};
}

}  // namespace nybble::cpu
