#include "nybble/engine/step_runner.h"

#include <algorithm>

namespace nybble {

StepRunner::StepRunner(Device& device, const Decoder& decoder, StepLimits limits, int64_t max_model_len,
                       bool use_graphs)
    : device_(&device),
      decoder_(&decoder),
      use_graphs_(use_graphs),
      metadata_(device, limits, max_model_len),
      sampled_(device.allocate(limits.sequences * int64_t{sizeof(int32_t)}, "sampled tokens")),
      host_sampled_(limits.sequences) {}

void StepRunner::run(std::span<const SequenceRun> runs, std::span<int32_t> next_tokens) {
  const StepView step = metadata_.upload(runs, LogitRows::kSampled);
  queue(step);
  if (step.logit_count == 0) return;
  device_->download(host_sampled_.data(), sampled_.get(), step.logit_count * int64_t{sizeof(int32_t)});
  size_t row = 0;
  for (size_t index = 0; index < runs.size(); ++index) {
    if (runs[index].sampling || step.is_decode()) next_tokens[index] = host_sampled_[row++];
  }
}

void StepRunner::run_for_logits(const SequenceRun& run, float* logits) {
  const StepView step = metadata_.upload({&run, 1}, LogitRows::kAll);
  if (step.is_decode()) {
    queue(step);
    download_rows(decoder_->logits(1), logits);
    return;
  }
  decoder_->forward(step.input, observer_);
  for (int64_t first = 0; first < step.logit_count; first += decoder_->max_logit_rows()) {
    const int64_t count = std::min(decoder_->max_logit_rows(), step.logit_count - first);
    decoder_->compute_logits(step.input, step.logit_rows + first, count);
    download_rows(decoder_->logits(count), logits + first * decoder_->vocabulary());
  }
}

void StepRunner::queue(const StepView& step) {
  if (!step.is_decode() || !use_graphs_ || observer_) return launch(step);
  Graph& graph = graphs_[{step.input.batch.sequences, step.input.batch.page_table_stride}];
  if (!graph) graph = device_->capture([this, step] { launch(step); });
  graph();
}

void StepRunner::launch(const StepView& step) {
  decoder_->forward(step.input, observer_);
  if (step.logit_count == 0) return;
  decoder_->compute_logits(step.input, step.is_decode() ? nullptr : step.logit_rows, step.logit_count);
  decoder_->sample(step.logit_count, step.sampling, reinterpret_cast<int32_t*>(sampled_.get()));
}

// Row by row, because rows are padded on the device.
void StepRunner::download_rows(const MatrixView& logits, float* target) {
  for (int64_t row = 0; row < logits.rows; ++row) {
    device_->download(target + row * logits.columns, logits.row<float>(row),
                      logits.columns * size_of(logits.dtype));
  }
}

}  // namespace nybble
