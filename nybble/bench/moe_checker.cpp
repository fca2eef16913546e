#include "nybble/bench/moe_checker.h"

#include <algorithm>

#include "nybble/bench/device_matrix.h"
#include "nybble/bench/workspace.h"

namespace nybble::bench {
namespace {

constexpr int64_t kSampleRows = 6;

}  // namespace

MoeChecker::MoeChecker(const MoeOp& op, bool bias)
    : device_(open_device("reference")),
      operation_(op, device_->description(), {.max_tokens = kSampleRows}),
      weights_(*device_, op, bias, 1) {}

std::vector<int64_t> MoeChecker::sample_rows(int64_t tokens) {
  const int64_t count = std::min(tokens, kSampleRows);
  std::vector<int64_t> rows(count);
  for (int64_t index = 1; index < count; ++index) rows[index] = index * (tokens - 1) / (count - 1);
  return rows;
}

std::vector<float> MoeChecker::expected(std::span<const float> input, std::span<const float> router_logits) {
  const MoeOp& op = operation_.op();
  const int64_t rows = std::ssize(input) / op.hidden();
  DeviceMatrix inputs(*device_, DType::kFloat32, rows, op.hidden());
  DeviceMatrix logits(*device_, DType::kFloat32, rows, op.experts());
  const DeviceMatrix outputs(*device_, DType::kFloat32, rows, op.hidden());
  inputs.upload(input);
  logits.upload(router_logits);
  const Workspace workspace(*device_, operation_.plan());
  operation_.run({inputs.view(), {logits.view()}, weights_[0].gate_up, weights_[0].down, outputs.view()},
                 workspace.context());
  return outputs.download(sample_rows(rows));
}

}  // namespace nybble::bench
