#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "nybble/backends/host/adjusted_logits.h"
#include "nybble/backends/host/drafting.h"
#include "nybble/backends/reference/operations.h"
#include "nybble/core/parallel_for.h"

namespace nybble::reference {
namespace {

// The least logit that min-p, top-k and then top-p keep. Comparing with it keeps ties together.
float least_kept_logit(std::span<const float> logits, const SamplingRow& row) {
  if (!row.filtered()) return -std::numeric_limits<float>::infinity();
  std::vector<float> sorted(logits.begin(), logits.end());
  std::ranges::sort(sorted, std::greater{});
  std::erase_if(sorted, [least = row.least_of_min_p(sorted.front())](float logit) { return logit < least; });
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

int32_t sample(std::span<const float> logits, const SamplingRow& row, const SampleOp::Arguments& arguments) {
  const auto largest = std::ranges::max_element(logits);
  const bool has_nan = std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); });
  if (has_nan || std::isinf(*largest)) return kNoToken;
  if (row.given_token != kNoToken) return row.given_token;
  if (row.greedy()) return static_cast<int32_t>(largest - logits.begin());

  const float least = least_kept_logit(logits, row);
  int32_t best = kNoToken;
  double best_score = -std::numeric_limits<double>::infinity();
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < least) continue;
    const double score =
        (double{logits[token]} - *largest) / row.temperature + row.noise(arguments.id_of(token));
    if (score > best_score) {
      best_score = score;
      best = token;
    }
  }
  return best;
}

void report(std::span<const float> logits, int32_t token, int64_t places, LogprobReport& report) {
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int32_t id) { return logits[id]; });
  const double largest = logits[order.front()];
  double mass = 0;
  for (const float logit : logits) mass += std::exp(logit - largest);
  const auto logprob = [&](int32_t id) { return static_cast<float>(logits[id] - largest - std::log(mass)); };
  report.logprob = logprob(token);
  for (int64_t place = 0; place < std::min(places, std::ssize(logits)); ++place) {
    report.top_tokens[place] = order[place];
    report.top_logprobs[place] = logprob(order[place]);
  }
}

}  // namespace

void run(const SampleOp& op, const SampleOp::Arguments& arguments) {
  host::adjust_logits(arguments);
  parallel_for(arguments.tokens(), 1, [&](int64_t row, int64_t) {
    const std::span<const float> logits(arguments.logits.row<float>(row), op.vocabulary);
    std::vector<float> scratch;
    const int32_t token = arguments.token_ids[row] =
        arguments.id_of(sample(host::masked_logits(arguments, row, scratch), arguments.rows[row], arguments));
    host::restore_logits(arguments, row);
    const int32_t places = arguments.rows[row].top_logprobs;
    if (arguments.reports != nullptr && places >= 0 && token != kNoToken) {
      report(logits, token, places, arguments.reports[row]);
    }
  });
}

void run(const AcceptOp& /*op*/, const AcceptOp::Arguments& arguments) { host::accept(arguments); }

void run(const GatherOp& /*op*/, const GatherOp::Arguments& arguments) { host::gather(arguments); }

}  // namespace nybble::reference
