#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <vector>

namespace nybble {

// Chooses each step's length of draft: the one that promises the most tokens for the time, which may be 0.
//
// It measures how often each place of a draft is accepted, given that those before it were. Counts fade, and
// with few of them the estimate is hopeful. So a drafter that was given up on is tried again now and then,
// and the more rarely the more a try costs.
class DraftPolicy {
 public:
  // Of a step in which so many sequences each verify so many drafted tokens and draft as many again.
  using StepCost = std::function<double(int64_t sequences, int64_t draft_tokens)>;

  // Without a cost, every draft is as long as it may be.
  explicit DraftPolicy(int64_t longest, StepCost cost = {}) : places_(longest), cost_(std::move(cost)) {}

  [[nodiscard]] bool adapts() const { return cost_ != nullptr; }
  void note_verdict(size_t place, bool is_accepted);
  // Call it once a step. The result is at most `longest`.
  int64_t next_length(int64_t sequences, int64_t longest);

 private:
  struct Place {
    double tried = 0;
    double accepted = 0;
    bool is_fresh = false;  // it was tried in the last step

    void fade();
    [[nodiscard]] double estimate(double expected) const;
  };

  double cost_of(int64_t sequences, int64_t draft_tokens);

  std::vector<Place> places_;
  StepCost cost_;
  std::map<std::pair<int64_t, int64_t>, double> known_costs_;
};

}  // namespace nybble
