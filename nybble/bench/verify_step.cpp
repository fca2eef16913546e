#include "nybble/bench/verify_step.h"

#include <algorithm>
#include <chrono>

#include "nybble/bench/statistics.h"

namespace nybble::bench {
namespace {

// Notes the time between its calls. A request's last steps have no room for a whole draft, and do not count.
class TimingDrafter final : public Drafter {
 public:
  TimingDrafter(int64_t length, int64_t vocabulary) : length_(length), vocabulary_(vocabulary) {}

  std::vector<Draft> propose(std::span<const DraftRequest> requests) override {
    const auto now = std::chrono::steady_clock::now();
    if (step_start_)
      microseconds_.push_back(std::chrono::duration<double, std::micro>(now - *step_start_).count());
    step_start_ = now;
    std::vector<Draft> drafts;
    for (const DraftRequest& request : requests) {
      if (request.most_tokens < length_) step_start_.reset();
      for (int32_t& token : drafts.emplace_back(length_)) {
        token = static_cast<int32_t>(mix_bits(++drafted_) % vocabulary_);
      }
    }
    return drafts;
  }

  [[nodiscard]] double median_microseconds() const {
    require(!microseconds_.empty(), "no step verified ", length_, " drafted tokens; time more steps");
    return quantile(microseconds_, 0.5);
  }

 private:
  int64_t length_;
  int64_t vocabulary_;
  uint64_t drafted_ = 0;
  std::optional<std::chrono::steady_clock::time_point> step_start_;
  std::vector<double> microseconds_;
};

}  // namespace

std::vector<VerifyStepTiming> time_verify_steps(Engine& engine, const Streams& streams,
                                                std::span<const int64_t> draft_lengths) {
  std::vector<VerifyStepTiming> timings;
  for (const int64_t length : draft_lengths) {
    const auto drafter = std::make_shared<TimingDrafter>(length, engine.executor().vocabulary());
    engine.use_drafter(drafter);
    run_streams(engine, streams, {});
    engine.use_drafter(nullptr);
    timings.push_back({length, drafter->median_microseconds()});
  }
  return timings;
}

std::optional<SpeculationOptions> speculation_to_time(std::span<const int64_t> draft_lengths,
                                                      int64_t decode_steps,
                                                      const std::optional<SpeculationOptions>& given) {
  if (draft_lengths.empty()) return given;
  for (const int64_t length : draft_lengths) {
    require(length >= 0, "num_speculative_tokens must be at least 0, not ", length);
    require(!given || length <= given->num_speculative_tokens, "a step cannot verify ", length,
            " drafted tokens, which is more than --speculative-config has");
    // The step after a timed one must ask for a draft too.
    const int64_t least_steps = std::max<int64_t>(length + 1, 3);
    require(decode_steps >= least_steps, "to time a step that verifies ", length,
            " drafted tokens, the steps to time (--max-tokens) must be at least ", least_steps, ", not ",
            decode_steps);
  }
  return given.value_or(SpeculationOptions{std::max<int64_t>(std::ranges::max(draft_lengths), 1)});
}

}  // namespace nybble::bench
