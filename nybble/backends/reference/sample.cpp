#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "nybble/backends/reference/operations.h"
#include "nybble/core/parallel_for.h"

namespace nybble::reference {
namespace {

// The least logit that top-k and then top-p keep. Comparing with it keeps ties together.
float least_kept_logit(std::span<const float> logits, const SamplingRow& row) {
  if (!row.filtered()) return -std::numeric_limits<float>::infinity();
  std::vector<float> sorted(logits.begin(), logits.end());
  std::ranges::sort(sorted, std::greater{});
  if (row.top_k > 0 && row.top_k < std::ssize(sorted)) {
    std::erase_if(sorted, [least = sorted[row.top_k - 1]](float logit) { return logit < least; });
  }
  if (row.top_p >= 1) return sorted.back();

  const auto mass = [&](double logit) { return std::exp((logit - sorted.front()) / row.temperature); };
  double total = 0;
  for (const float logit : sorted) total += mass(logit);
  double kept = 0;
  for (const float logit : sorted) {
    kept += mass(logit);
    if (kept >= row.top_p * total) return logit;
  }
  return sorted.back();
}

int32_t sample(std::span<const float> logits, const SamplingRow& row) {
  const auto largest = std::ranges::max_element(logits);
  const bool has_nan = std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); });
  if (has_nan || std::isinf(*largest)) return kNoToken;
  if (row.greedy()) return static_cast<int32_t>(largest - logits.begin());

  const float least = least_kept_logit(logits, row);
  int32_t best = kNoToken;
  double best_score = -std::numeric_limits<double>::infinity();
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < least) continue;
    const double score = (double{logits[token]} - *largest) / row.temperature + row.noise(token);
    if (score > best_score) {
      best_score = score;
      best = token;
    }
  }
  return best;
}

}  // namespace

void run(const SampleOp& op, const SampleOp::Arguments& arguments) {
  parallel_for(arguments.tokens(), 1, [&](int64_t row, int64_t) {
    const std::span<const float> logits(arguments.logits.row<float>(row), op.vocabulary);
    arguments.token_ids[row] = sample(logits, arguments.rows[row]);
  });
}

}  // namespace nybble::reference
