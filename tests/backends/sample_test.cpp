#include <cmath>
#include <numeric>

#include "tests/backends/conformance.h"

namespace nybble::test {
namespace {

std::vector<int32_t> run(Target<SampleOp> target, const HostMatrix& logits,
                         const std::vector<SamplingRow>& rows, Spacing spacing = Spacing::kDense) {
  Rig rig(target.device());
  const MatrixView ids = rig.output("token_ids", 1, logits.rows, DType::kFloat32);  // as wide as int32_t
  rig.run(*target.kernel, SampleOp{logits.columns},
          {rig.input("logits", logits, DType::kFloat32, spacing), rig.input("rows", rows),
           static_cast<int32_t*>(ids.data)});
  std::vector<int32_t> tokens;
  for (const float bits : rig.read(ids).values) tokens.push_back(bit_cast<int32_t>(bits));
  return tokens;
}

// `count` rows that cycle through `settings`, each with its own seed.
std::vector<SamplingRow> seeded(const std::vector<SamplingRow>& settings, int64_t count) {
  std::vector<SamplingRow> rows(count);
  for (int64_t row = 0; row < count; ++row) {
    rows[row] = settings[row % settings.size()];
    rows[row].seed = random_bits(7, row);
  }
  return rows;
}

const std::vector<SamplingRow> kSettings = {{0, 0, 1},     {1, 0, 1},       {0.6F, 20, 0.95F}, {1, 0, 0.9F},
                                            {2, 50, 1},    {1, 1, 1},       {1.5F, 0, 0.3F},   {0.05F, 0, 1},
                                            {1, 2, 1},     {3, 1000, 0.5F}, {1, 1 << 30, 1},   {1, 0, 1e-6F},
                                            {100, 5, 0.7F}};

class Sample : public KernelTest<SampleOp> {
 protected:
  // Devices draw the same noise, so they differ only if two scores tie to within rounding. These seeds do
  // not.
  void expect_agreement(int64_t vocabulary, int64_t count, bool ties) {
    HostMatrix logits = random_matrix(count, vocabulary, 1, 3);
    for (size_t index = 0; index < logits.values.size(); ++index) {
      float& logit = logits.values[index];
      logit = ties ? std::round(logit) : logit + random_unit(2, index) / 16;
      if (index % 11 == 10) logit = -INFINITY;
    }
    const std::vector<SamplingRow> rows = seeded(kSettings, count);
    const auto& expected = shared_result([&] { return run(reference_target<SampleOp>(), logits, rows); });
    if (!admits({vocabulary}, count)) return;
    const std::vector<int32_t> actual =
        run(target(), logits, rows, ties ? Spacing::kUnaligned : Spacing::kDense);
    for (int64_t row = 0; row < count; ++row) {
      ASSERT_EQ(actual[row], expected[row])
          << "vocabulary " << vocabulary << (ties ? " with ties" : "") << ", row " << row << ", temperature "
          << rows[row].temperature << ", top_k " << rows[row].top_k << ", top_p " << rows[row].top_p;
    }
  }
};

TEST_P(Sample, AgreesOnEverySetting) {
  for (const int64_t vocabulary : {2, 7, 259, 1024, 5003}) {
    for (const bool ties : {false, true}) expect_agreement(vocabulary, 65, ties);
  }
}

TEST_P(Sample, RealShapes) {
  expect_agreement(151936, 13, true);
  expect_agreement(201088, 26, false);
  expect_agreement(201088, 1, false);
}

NYBBLE_TEST_AGAINST_REFERENCE(Sample, SampleOp);

class SampleByHand : public KernelTest<SampleOp> {
 protected:
  // Draws from logits whose softmax at temperature 1 is `probabilities`. Frequencies must follow `weights`.
  void expect_distribution(const std::vector<double>& probabilities, SamplingRow setting,
                           const std::vector<double>& weights) {
    constexpr int64_t kDraws = 2000;
    HostMatrix logits(kDraws, std::ssize(probabilities));
    for (int64_t row = 0; row < kDraws; ++row) {
      std::ranges::transform(probabilities, logits.row(row).begin(),
                             [](double share) { return std::log(share); });
    }
    if (!admits({logits.columns}, kDraws)) return;
    const std::vector<int32_t> tokens = run(target(), logits, seeded({setting}, kDraws));
    const double total = std::reduce(weights.begin(), weights.end());
    for (int32_t token = 0; token < logits.columns; ++token) {
      const double share = weights[token] / total;
      EXPECT_NEAR(static_cast<double>(std::ranges::count(tokens, token)), kDraws * share,
                  4 * std::sqrt(kDraws * share * (1 - share)))
          << "token " << token << ", temperature " << setting.temperature << ", top_k " << setting.top_k
          << ", top_p " << setting.top_p;
    }
  }
};

TEST_P(SampleByHand, GreedyTakesTheLowestOfTiedIds) {
  HostMatrix logits(4, 40000, -3);
  for (const int64_t token : {39999, 20001, 1234}) logits.at(0, token) = logits.at(1, token) = -1;
  logits.at(2, 39999) = -2;
  logits.at(3, 5) = -0.0F;
  logits.at(3, 6) = 0;
  if (!admits({logits.columns}, logits.rows)) return;
  EXPECT_EQ(run(target(), logits, seeded({{0, 0, 1}, {1, 1, 1}}, 4)), (std::vector{1234, 1234, 39999, 5}));
}

TEST_P(SampleByHand, ARowThatIsNotFiniteGivesNoToken) {
  HostMatrix logits(5, 3001, -INFINITY);
  logits.at(0, 7) = logits.at(1, 7) = logits.at(2, 7) = logits.at(4, 7) = 1;
  logits.at(0, 3000) = NAN;
  logits.at(1, 0) = -NAN;
  logits.at(2, 1500) = INFINITY;
  if (!admits({logits.columns}, logits.rows)) return;
  for (const SamplingRow setting : {SamplingRow{0, 0, 1}, {1, 0, 1}, {1, 10, 0.9F}}) {
    EXPECT_EQ(run(target(), logits, seeded({setting}, 5)),
              (std::vector{kNoToken, kNoToken, kNoToken, kNoToken, 7}))
        << "temperature " << setting.temperature << ", top_k " << setting.top_k;
  }
}

TEST_P(SampleByHand, ATinyTemperatureIsGreedy) {
  HostMatrix logits(2, 100, 40);
  logits.at(0, 61) = logits.at(1, 61) = 41;
  if (!admits({logits.columns}, logits.rows)) return;
  EXPECT_EQ(run(target(), logits, seeded({{1e-37F, 0, 1}, {1e-37F, 5, 0.9F}}, 2)), (std::vector{61, 61}));
}

TEST_P(SampleByHand, LargeNumberOfDrawsFollowsTheDistribution) {
  const std::vector shares = {0.1, 0.4, 0.05, 0.25, 0.1, 0.07, 0.03};
  expect_distribution(shares, {1, 0, 1}, shares);
  expect_distribution(shares, {0.5F, 0, 1}, {100, 1600, 25, 625, 100, 49, 9});
  expect_distribution(shares, {1, 2, 1}, {0, 40, 0, 25, 0, 0, 0});
  expect_distribution(shares, {1, 3, 1}, {10, 40, 0, 25, 10, 0, 0});  // the third has a tie
  expect_distribution(shares, {1, 0, 0.6F}, {0, 40, 0, 25, 0, 0, 0});
  expect_distribution(shares, {1, 0, 0.7F}, {10, 40, 0, 25, 10, 0, 0});
  expect_distribution(shares, {1, 2, 0.6F}, {0, 1, 0, 0, 0, 0, 0});     // 0.4 is 62% of what top-k leaves
  expect_distribution(shares, {0.5F, 0, 0.6F}, {0, 1, 0, 0, 0, 0, 0});  // and 64% at this temperature
}

NYBBLE_TEST_EVERY_KERNEL(SampleByHand, SampleOp);

}  // namespace
}  // namespace nybble::test
