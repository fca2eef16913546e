#include "nybble/backends/host/routing.h"

#include <cmath>

namespace nybble::host {
namespace {

bool outranks(float logit, float other) { return logit > other || (std::isnan(other) && !std::isnan(logit)); }

// An insertion sort that keeps the best top_k. Experts arrive in order, so ties go to the lower index.
void choose_experts(const MoeOp& op, const float* logits, ExpertChoice* choices) {
  for (int32_t expert = 0; expert < op.experts(); ++expert) {
    int place = expert < op.top_k ? expert : op.top_k;
    for (; place > 0 && outranks(logits[expert], logits[choices[place - 1].expert]); --place) {
      if (place < op.top_k) choices[place] = choices[place - 1];
    }
    if (place < op.top_k) choices[place].expert = expert;
  }
}

}  // namespace

void route_token(const MoeOp& op, const float* logits, ExpertChoice* choices) {
  choose_experts(op, logits, choices);
  const double largest = logits[choices[0].expert];
  const auto mass = [&](int64_t expert) { return std::exp(logits[expert] - largest); };
  double total = 0;
  if (op.renormalize) {
    for (int rank = 0; rank < op.top_k; ++rank) total += mass(choices[rank].expert);
  } else {
    for (int64_t expert = 0; expert < op.experts(); ++expert) total += mass(expert);
  }
  for (int rank = 0; rank < op.top_k; ++rank) {
    choices[rank].weight = static_cast<float>(mass(choices[rank].expert) / total);
  }
}

}  // namespace nybble::host
