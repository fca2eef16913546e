#include "nybble/engine/step_metadata.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "nybble/engine/page_pool.h"

namespace nybble {
namespace {

// A table as wide as max_model_len would be most of the upload. Its stride grows by doubling instead, so a
// long request needs only a few graphs.
int64_t page_table_stride(int64_t longest_context) {
  constexpr uint64_t kLeastStride = 256;
  return static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(pages_for(longest_context), kLeastStride)));
}

// Byte offsets of the arrays, each on a 16-byte boundary.
struct Layout {
  Layout(int64_t tokens, int64_t sequences, int64_t stride)
      : sampling(append<SamplingRow>(sequences)),
        run_starts(append<int32_t>(sequences + 1)),
        token_ids(append<int32_t>(tokens)),
        token_sequences(append<int32_t>(tokens)),
        positions(append<int32_t>(tokens)),
        logit_rows(append<int32_t>(tokens)),
        page_table(append<int32_t>(sequences * stride)) {}

  template <class Element>
  int64_t append(int64_t count) {
    return std::exchange(bytes, bytes + round_up(count * int64_t{sizeof(Element)}, 16));
  }

  int64_t bytes = 0;
  int64_t sampling;
  int64_t run_starts;
  int64_t token_ids;
  int64_t token_sequences;
  int64_t positions;
  int64_t logit_rows;
  int64_t page_table;
};

// The counts of a step, without its addresses.
DecoderInput measure(std::span<const SequenceRun> runs) {
  DecoderInput input{.batch = {.sequences = static_cast<int32_t>(runs.size())}};
  int64_t longest_context = 0;
  for (const SequenceRun& run : runs) {
    input.tokens += std::ssize(run.tokens);
    input.batch.longest_run = std::max(input.batch.longest_run, static_cast<int32_t>(run.tokens.size()));
    longest_context = std::max(longest_context, run.end_position());
  }
  input.batch.page_table_stride = static_cast<int32_t>(page_table_stride(longest_context));
  return input;
}

}  // namespace

StepMetadata::StepMetadata(Device& device, StepLimits limits, int64_t max_model_len)
    : device_(&device),
      capacity_(Layout(limits.tokens, limits.sequences, page_table_stride(max_model_len)).bytes),
      buffer_(device.allocate(capacity_, "step metadata")) {}

StepView StepMetadata::upload(std::span<const SequenceRun> runs, LogitRows wanted) {
  StepView step{.input = measure(runs)};
  RaggedBatch& batch = step.input.batch;
  const Layout layout(step.input.tokens, batch.sequences, batch.page_table_stride);
  require(layout.bytes <= capacity_, "a step is larger than the engine's limits");
  staging_.assign(layout.bytes, std::byte{});

  auto* logit_rows = on_host<int32_t>(layout.logit_rows);
  int32_t start = 0;
  for (int32_t sequence = 0; sequence < batch.sequences; ++sequence) {
    const SequenceRun& run = runs[sequence];
    const auto end = static_cast<int32_t>(start + run.tokens.size());
    std::ranges::copy(run.tokens, on_host<int32_t>(layout.token_ids) + start);
    std::fill_n(on_host<int32_t>(layout.token_sequences) + start, end - start, sequence);
    auto* positions = on_host<int32_t>(layout.positions);
    std::iota(positions + start, positions + end, static_cast<int32_t>(run.first_position));
    std::ranges::copy(run.pages.first(pages_for(run.end_position())),
                      on_host<int32_t>(layout.page_table) + int64_t{sequence} * batch.page_table_stride);
    if (run.sampling || step.is_decode()) {
      on_host<SamplingRow>(layout.sampling)[step.logit_count] = run.sampling.value_or(SamplingRow{});
      logit_rows[step.logit_count++] = end - 1;
    }
    on_host<int32_t>(layout.run_starts)[sequence + 1] = end;
    start = end;
  }
  if (wanted == LogitRows::kAll) {
    step.logit_count = step.input.tokens;
    std::iota(logit_rows, logit_rows + step.logit_count, 0);
  }
  device_->upload(buffer_.get(), staging_.data(), layout.bytes);

  step.input.token_ids = on_device<int32_t>(layout.token_ids);
  batch.run_starts = on_device<int32_t>(layout.run_starts);
  batch.token_sequences = on_device<int32_t>(layout.token_sequences);
  batch.positions = on_device<int32_t>(layout.positions);
  batch.page_table = on_device<int32_t>(layout.page_table);
  step.logit_rows = on_device<int32_t>(layout.logit_rows);
  step.sampling = on_device<SamplingRow>(layout.sampling);
  return step;
}

}  // namespace nybble
