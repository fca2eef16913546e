#include "nybble/scheduling/draft_policy.h"

#include <cmath>
#include <utility>

namespace nybble {
namespace {

// The estimate counts this many tries that never happened. They go as well as the place before does, and at
// the first as well as a good drafter's.
constexpr double kHopefulTries = 2;
constexpr double kHopefulAcceptance = 0.9;
// What a step leaves of the counts. The first sets how soon a fall in acceptance shows, and the second how
// often a length that does not pay is tried again.
constexpr double kKeptAfterTry = 1 - 1.0 / 50;
constexpr double kKeptWithoutTry = 1 - 1.0 / 300;
// More would add little precision, and a verdict of many requests would outlast them by too long.
constexpr double kMostTries = 128;
// In standard deviations. Bad luck could otherwise stop drafts that pay, and with them the counting.
constexpr double kBenefitOfDoubt = 0.5;

}  // namespace

void DraftPolicy::Place::fade() {
  double kept = std::exchange(is_fresh, false) ? kKeptAfterTry : kKeptWithoutTry;
  if (tried * kept > kMostTries) kept = kMostTries / tried;
  tried *= kept;
  accepted *= kept;
}

double DraftPolicy::Place::estimate(double expected) const {
  const double deviation = std::sqrt(accepted * (tried - accepted) / (tried + kHopefulTries));
  return (accepted + kHopefulTries * expected + kBenefitOfDoubt * deviation) / (tried + kHopefulTries);
}

void DraftPolicy::note_verdict(size_t place, bool is_accepted) {
  Place& counts = places_[place];
  counts.tried += 1;
  counts.accepted += is_accepted ? 1 : 0;
  counts.is_fresh = true;
}

int64_t DraftPolicy::next_length(int64_t sequences, int64_t longest) {
  for (Place& place : places_) place.fade();
  if (!adapts() || longest == 0) return longest;
  int64_t best = 0;
  double best_rate = 1 / cost_of(sequences, 0);
  double acceptance = kHopefulAcceptance;
  double chance = 1;  // that a draft is right this far
  double tokens = 1;
  for (int64_t length = 1; length <= longest; ++length) {
    acceptance = places_[length - 1].estimate(acceptance);
    chance *= acceptance;
    tokens += chance;
    if (const double rate = tokens / cost_of(sequences, length); rate > best_rate) {
      best = length;
      best_rate = rate;
    }
  }
  return best;
}

double DraftPolicy::cost_of(int64_t sequences, int64_t draft_tokens) {
  const auto [entry, is_new] = known_costs_.try_emplace({sequences, draft_tokens});
  if (is_new) entry->second = cost_(sequences, draft_tokens);
  return entry->second;
}

}  // namespace nybble
