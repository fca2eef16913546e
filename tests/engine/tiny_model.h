#pragma once

#include <gmock/gmock.h>

#include "nybble/engine/options.h"
#include "tests/models/weight_of.h"
#include "tests/support/devices.h"

namespace nybble::test {

constexpr int64_t kTinyVocabulary = 301;  // odd, so that rows of logits need padding
constexpr int32_t kTinyEndToken = 300;    // of the hybrid

struct TinyShape {
  int64_t max_positions = 512;
  int64_t layers = 2;
  bool has_experts = true;  // without a router there is no near-tie, so every position can be bounded
  bool tied_head = false;
  bool is_hybrid = false;  // Gated DeltaNet in every other layer, no window, and shared experts
  bool has_drafter =
      false;  // one layer, with a window unless the model is a hybrid, and two thirds of the tokens
  int64_t vocabulary = kTinyVocabulary;
};

// Two layers with generated weights that between them take every path of every block: a dense MLP and
// experts, one qkv product and two, a sliding window with sinks and full attention with head norms.
Model tiny_model(TinyShape shape = {});

std::vector<int64_t> random_prompt(int64_t length, uint64_t seed);

inline std::span<const float> row_of(const std::vector<float>& logits, size_t position) {
  return std::span(logits).subspan(position * kTinyVocabulary, kTinyVocabulary);
}

double logprob_of(std::span<const float> logits, int64_t token);

// Runs a test on each back end, or skips it with the reason.
class OnEveryBackend : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable(GetParam())) GTEST_SKIP() << *reason;
  }

  [[nodiscard]] static std::string device() { return std::string(name_of(GetParam())); }
};

#define NYBBLE_ON_EVERY_BACKEND(suite)                                                                   \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(Backend::kReference, Backend::kCpu, Backend::kCuda), \
                           [](const auto& test) { return std::string(name_of(test.param)); })

inline auto refuses_with(const std::string& text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

}  // namespace nybble::test
