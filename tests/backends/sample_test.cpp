#include <array>
#include <cmath>
#include <numeric>

#include "tests/backends/conformance.h"

namespace nybble::test {
namespace {

std::vector<int32_t> run(Target<SampleOp> target, const HostMatrix& logits,
                         const std::vector<SamplingRow>& rows, Spacing spacing = Spacing::kDense) {
  Rig rig(target.device());
  int32_t* tokens = rig.in_place("token_ids", std::vector<int32_t>(logits.rows, -7));
  rig.run(*target.kernel, SampleOp{logits.columns},
          {rig.input("logits", logits, DType::kFloat32, spacing), rig.input("rows", rows), tokens});
  return rig.read(tokens);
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

const std::vector<SamplingRow> kSettings = {
    {0, 0, 1},       {1, 0, 1},       {0.6F, 20, 0.95F}, {1, 0, 0.9F},        {2, 50, 1},
    {1, 1, 1},       {1.5F, 0, 0.3F}, {0.05F, 0, 1},     {1, 2, 1},           {3, 1000, 0.5F},
    {1, 1 << 30, 1}, {1, 0, 1e-6F},   {100, 5, 0.7F},    {1, 0, 1, 0, 0.03F}, {2, 30, 0.8F, 0, 0.2F}};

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

// A trained model's likely tokens have neighbouring ids, so a few parts of a row hold all that a filter
// keeps.
TEST_P(Sample, AgreesWhenTheLikelyTokensAreNeighbours) {
  constexpr int64_t kVocabulary = 270001;
  const std::vector<SamplingRow> rows =
      seeded({{0.6F, 20, 0.95F}, {4, 3, 1}, {4, 300, 1}, {1, 0, 0.9F}, {4, 2000, 0.9F}}, 15);
  HostMatrix logits = random_matrix(std::ssize(rows), kVocabulary, 1, 1);
  for (int64_t row = 0; row < logits.rows; ++row) {
    const int64_t first = std::array<int64_t, 3>{0, 100000, kVocabulary - 400}[row % 3];
    for (int64_t token = first; token < first + 400; ++token) {
      logits.at(row, token) += 12 + random_unit(row, token);
    }
  }
  const auto& expected = shared_result([&] { return run(reference_target<SampleOp>(), logits, rows); });
  if (!admits({kVocabulary}, logits.rows)) return;
  EXPECT_EQ(run(target(), logits, rows), expected);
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
  expect_distribution(shares, {.temperature = 1, .min_p = 0.2F}, {10, 40, 0, 25, 10, 0, 0});
  expect_distribution(shares, {.temperature = 0.5F, .min_p = 0.2F}, {0, 1600, 0, 625, 0, 0, 0});
}

TEST_P(SampleByHand, BiasAndPenaltiesDecideTheDrawAndLeaveTheLogitsAsTheyWere) {
  // Token 3 leads token 4 by 1, or by 2 in the last row, where both are negative.
  HostMatrix logits(8, 3000, -100);
  for (int64_t row = 0; row < logits.rows; ++row) {
    logits.at(row, 3) = row == 7 ? -4 : 4;
    logits.at(row, 4) = row == 7 ? -6 : 3;
  }
  std::vector<AdjustmentRow> adjustments;
  std::vector<AdjustedToken> entries;
  const auto add_row = [&](Penalties penalties, const std::vector<AdjustedToken>& own,
                           int32_t latest_draw = -1) {
    adjustments.push_back(
        {penalties, static_cast<int32_t>(entries.size()), static_cast<int32_t>(own.size()), latest_draw});
    entries.insert(entries.end(), own.begin(), own.end());
  };
  add_row({}, {});
  add_row({.repetition = 2}, {{.token = 2999, .bias = 105}});  // which has not occurred
  add_row({.presence = 2, .frequency = 2}, {{3, 0}});          // only in the prompt
  add_row({.presence = 0.6F}, {{3, 5}});
  std::vector<AdjustedToken> long_history;  // more than a block has threads
  for (int32_t token = 1500; token > 4; --token) long_history.push_back({token, 1});
  long_history.push_back({3, 2});
  add_row({.frequency = 0.6F}, long_history);
  add_row({.frequency = 0.6F}, {{3, 1}, {}}, 0);
  add_row({.presence = 1.1F}, {{9, 1}, {}}, 1);
  add_row({.repetition = 2}, {{3, 0}});
  if (!admits({logits.columns}, logits.rows)) return;

  Rig rig(target().device());
  const SampleOp::Arguments arguments{rig.in_place("logits", logits, DType::kFloat32),
                                      rig.input("rows", std::vector<SamplingRow>(logits.rows)),
                                      rig.in_place("token_ids", std::vector<int32_t>(logits.rows, 3)),
                                      rig.input("adjustments", adjustments),
                                      rig.in_place("entries", entries)};
  rig.run(*target().kernel, SampleOp{logits.columns}, arguments);
  EXPECT_EQ(rig.read(arguments.token_ids), (std::vector{3, 2999, 3, 3, 4, 4, 4, 4}));
  EXPECT_EQ(rig.read(arguments.logits).values, logits.values);
}

void expect_report(const LogprobReport& report, std::span<const float> logits, int32_t token,
                   int64_t places) {
  double mass = 0;
  for (const double logit : logits) mass += std::exp(logit);
  EXPECT_NEAR(report.logprob, logits[token] - std::log(mass), 1e-4);
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t other) { return logits[other]; });
  for (int64_t place = 0; place < std::min(places, std::ssize(logits)); ++place) {
    EXPECT_EQ(report.top_tokens[place], order[place]);
    EXPECT_NEAR(report.top_logprobs[place], logits[order[place]] - std::log(mass), 1e-4);
  }
}

TEST_P(SampleByHand, ReportsAreOfTheUnfilteredLogits) {
  const std::vector<SamplingRow> rows = {{.top_logprobs = kMostTopLogprobs},
                                         {.temperature = 3, .top_k = 4, .top_logprobs = 0},
                                         {.top_logprobs = 3, .given_token = 5},
                                         {}};
  for (const int64_t vocabulary : {7, 5003, 151936}) {
    SCOPED_TRACE(vocabulary);
    HostMatrix logits = random_matrix(4, vocabulary, 1, 3);  // in bf16, so with ties
    if (!admits({vocabulary}, logits.rows)) continue;
    Rig rig(target().device());
    const SampleOp::Arguments arguments{
        .logits = rig.input("logits", logits, DType::kFloat32, Spacing::kUnaligned),
        .rows = rig.input("rows", rows),
        .token_ids = rig.in_place("token_ids", std::vector<int32_t>(4)),
        .reports = rig.in_place("reports", std::vector<LogprobReport>(4))};
    rig.run(*target().kernel, SampleOp{vocabulary}, arguments);
    const std::vector<int32_t> tokens = rig.read(arguments.token_ids);
    const std::vector<LogprobReport> reports = rig.read(arguments.reports);
    EXPECT_EQ(tokens[2], 5);
    for (int row = 0; row < 3; ++row)
      expect_report(reports[row], logits.row(row), tokens[row], rows[row].top_logprobs);
    EXPECT_EQ(reports[3].logprob, 0);
  }
}

// Every third row is free, and the others share two masks: one of half the tokens, and one of a few.
TEST_P(SampleByHand, AMaskDrawsAsIfItsOtherTokensWereMinusInfinityAndChangesNoReport) {
  for (const int64_t vocabulary : {33, 5003, 151936}) {
    SCOPED_TRACE(vocabulary);
    const int64_t words = TokenMask::words_for(vocabulary);
    std::vector<uint32_t> masks(2 * words);
    for (int64_t word = 0; word < words; ++word) masks[word] = static_cast<uint32_t>(random_bits(3, word));
    for (const int64_t token : {int64_t{0}, int64_t{31}, vocabulary / 2, vocabulary - 1})
      masks[words + token / 32] |= 1U << (token % 32);

    std::vector<SamplingRow> rows = seeded(kSettings, 8);
    rows[1].top_logprobs = 3;
    HostMatrix logits = random_matrix(std::ssize(rows), vocabulary, 1, 3);
    HostMatrix masked = logits;
    std::vector<AdjustmentRow> adjustments(rows.size());
    for (int32_t row = 0; row < logits.rows; ++row) {
      const int32_t mask = adjustments[row].mask = row % 3 - 1;
      for (int64_t token = 0; mask >= 0 && token < vocabulary; ++token) {
        if ((masks[mask * words + token / 32] >> (token % 32)) % 2 == 0) masked.at(row, token) = -INFINITY;
      }
    }
    if (!admits({vocabulary}, logits.rows)) continue;
    const std::vector<int32_t> expected = run(target(), masked, rows);

    Rig rig(target().device());
    const SampleOp::Arguments arguments{rig.input("logits", logits, DType::kFloat32, Spacing::kUnaligned),
                                        rig.input("rows", rows),
                                        rig.in_place("token_ids", std::vector<int32_t>(rows.size())),
                                        rig.input("adjustments", adjustments),
                                        rig.in_place("entries", std::vector<AdjustedToken>(1)),
                                        rig.in_place("reports", std::vector<LogprobReport>(rows.size())),
                                        rig.input("masks", masks)};
    rig.run(*target().kernel, SampleOp{vocabulary}, arguments);
    EXPECT_EQ(rig.read(arguments.token_ids), expected);
    expect_report(rig.read(arguments.reports)[1], logits.row(1), expected[1], 3);
  }
}

TEST_P(SampleByHand, AMaskHidesNoLogitThatIsNotFiniteAndAnEmptyOneGivesNoToken) {
  HostMatrix logits(4, 20);
  logits.at(0, 9) = NAN;
  logits.at(1, 9) = INFINITY;
  if (!admits({logits.columns}, logits.rows)) return;
  Rig rig(target().device());
  const SampleOp::Arguments arguments{
      .logits = rig.input("logits", logits, DType::kFloat32),
      .rows = rig.input("rows", std::vector<SamplingRow>(4)),
      .token_ids = rig.in_place("token_ids", std::vector<int32_t>(4)),
      .adjustments = rig.input(
          "adjustments", std::vector<AdjustmentRow>{{.mask = 0}, {.mask = 0}, {.mask = 1}, {.mask = 0}}),
      .adjusted_tokens = rig.in_place("entries", std::vector<AdjustedToken>(1)),
      .masks = rig.input("masks", std::vector<uint32_t>{1U << 5, 0})};
  rig.run(*target().kernel, SampleOp{logits.columns}, arguments);
  EXPECT_EQ(rig.read(arguments.token_ids), (std::vector{kNoToken, kNoToken, kNoToken, 5}));
}

NYBBLE_TEST_EVERY_KERNEL(SampleByHand, SampleOp);

}  // namespace
}  // namespace nybble::test
