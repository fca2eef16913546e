#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/vector_routines.h"
#include "nybble/backends/host/adjusted_logits.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

// Draws one token in a few vectorised passes over its logits, without sorting or copying them.
class Draw {
 public:
  Draw(const float* logits, const SampleOp::Arguments& arguments, int64_t row)
      : arguments_(&arguments),
        logits_(logits),
        count_(arguments.logits.columns),
        row_(arguments.rows[row]),
        largest_(maximum(logits, count_)) {}

  [[nodiscard]] int32_t token() const {
    if (!std::isfinite(largest_)) return kNoToken;
    if (row_.given_token != kNoToken) return row_.given_token;
    if (row_.greedy()) return next_at_least(0, largest_);
    const float least = std::fmax(least_of_top_k(), row_.least_of_min_p(largest_));
    int32_t best = best_at_least(least);
    if (row_.top_p >= 1) return best;
    // If top-p drops the winner it drops all that are no likelier too, so the rest compete again. Each round
    // leaves about half of the mass, so there are few.
    const double allowed = row_.top_p * mass(least);
    while (logits_[best] < largest_) {
      const float likelier = std::nextafter(logits_[best], largest_);
      if (mass(likelier) < allowed) break;
      best = best_at_least(likelier);
    }
    return best;
  }

  void report(int32_t token, LogprobReport& report) const {
    const double log_mass = largest_ + std::log(mass_at_least(logits_, count_, kLowest, largest_, 1));
    const auto logprob = [&](int32_t id) { return static_cast<float>(logits_[id] - log_mass); };
    report.logprob = logprob(token);
    const auto top = std::span(report.top_tokens).first(std::min<int64_t>(row_.top_logprobs, count_));
    if (top.empty()) return;
    find_likeliest(top);
    std::ranges::transform(top, report.top_logprobs, logprob);
  }

 private:
  static constexpr float kLowest = std::numeric_limits<float>::lowest();
  static constexpr double kGreatestNoise = 17;  // -ln(-ln(1 - 2^-24)) is 16.6

  // Maps the bits of floats to integers of the same order, and back.
  static int32_t flip_negative(int32_t bits) {
    return bits < 0 ? bits ^ std::numeric_limits<int32_t>::max() : bits;
  }
  static int64_t rank_of(float value) { return flip_negative(bit_cast<int32_t>(value)); }
  static float value_of(int64_t rank) { return bit_cast<float>(flip_negative(static_cast<int32_t>(rank))); }

  // Looks only at tokens that beat the last place so far, which soon are few.
  void find_likeliest(std::span<int32_t> top) const {
    const auto likelier = [&](int32_t one, int32_t other) {
      return logits_[one] > logits_[other] || (logits_[one] == logits_[other] && one < other);
    };
    std::iota(top.begin(), top.end(), 0);
    std::ranges::sort(top, likelier);
    for (int64_t start = std::ssize(top);;) {
      const int32_t token = next_at_least(start, std::nextafter(logits_[top.back()], INFINITY));
      if (token >= count_) return;
      top.back() = token;
      std::ranges::sort(top, likelier);
      start = token + 1;
    }
  }

  // A threshold that the k largest logits and their ties reach, and no others, found by bisection.
  [[nodiscard]] float least_of_top_k() const {
    if (row_.top_k <= 0 || row_.top_k >= count_) return kLowest;
    int64_t low = rank_of(kLowest);
    for (int64_t high = rank_of(std::numeric_limits<float>::max()); low < high;) {
      const int64_t middle = low + (high - low + 1) / 2;
      const int64_t reaching =
          value_of(middle) > largest_ ? 0 : count_at_least(logits_, count_, value_of(middle));
      if (reaching == row_.top_k) return value_of(middle);
      if (reaching > row_.top_k) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return value_of(low);
  }

  // The token with the best score among those whose logit is at least `least`.
  [[nodiscard]] int32_t best_at_least(float least) const {
    int32_t best = next_at_least(0, largest_);
    double best_score = noise(best);
    // No noise could lift a logit below this to that score, so most tokens need none computed.
    least = std::fmax(least, static_cast<float>(largest_ + (best_score - kGreatestNoise) * row_.temperature));
    for (int32_t token = next_at_least(0, least); token < count_; token = next_at_least(token + 1, least)) {
      const double score = (double{logits_[token]} - largest_) / row_.temperature + noise(token);
      if (score > best_score || (score == best_score && token < best)) {
        best_score = score;
        best = token;
      }
    }
    return best;
  }

  [[nodiscard]] float noise(int32_t token) const { return row_.noise(arguments_->id_of(token)); }

  [[nodiscard]] int32_t next_at_least(int64_t start, float least) const {
    return static_cast<int32_t>(find_at_least(logits_, start, count_, least));
  }

  [[nodiscard]] double mass(float least) const {
    return mass_at_least(logits_, count_, least, largest_, row_.temperature);
  }

  const SampleOp::Arguments* arguments_;
  const float* logits_;
  int64_t count_;
  SamplingRow row_;
  float largest_;
};

Assessment assess(const SampleOp& op, int64_t tokens, const DeviceDescription& device) {
  const auto bytes = static_cast<double>(tokens * op.vocabulary * size_of(DType::kFloat32));
  return {.microseconds = roofline_microseconds(device, bytes, 0), .precision = "float32"};
}

void launch(const SampleOp& /*op*/, const SampleOp::Arguments& arguments, const LaunchContext&) {
  host::adjust_logits(arguments);
  parallel_for(arguments.tokens(), 1, [&](int64_t row, int64_t) {
    const auto draw = [&](const float* logits) { return Draw(logits, arguments, row); };
    thread_local std::vector<float> scratch;
    const int32_t token = arguments.token_ids[row] =
        arguments.id_of(draw(host::masked_logits(arguments, row, scratch).data()).token());
    host::restore_logits(arguments, row);
    if (arguments.reports != nullptr && arguments.rows[row].top_logprobs >= 0 && token != kNoToken) {
      draw(arguments.logits.row<float>(row)).report(token, arguments.reports[row]);
    }
  });
}

}  // namespace

Kernel<SampleOp> sample_kernel() { return {"avx2_sample", Backend::kCpu, {Feature::kAvx2}, assess, launch}; }

}  // namespace nybble::cpu
