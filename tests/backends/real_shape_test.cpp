// The layers of Qwen3-30B-A3B and gpt-oss-20b at full size. The reference computes a sample of each result.
#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

using enum WeightFormat;

class LinearRealShape : public LinearTest {
 protected:
  // The first and last rows of a matrix, and some from all over it.
  static std::vector<int64_t> sample_rows(int64_t rows) {
    std::vector<int64_t> sample = {0, rows - 1};
    for (int index = 0; index < 62; ++index)
      sample.push_back(static_cast<int64_t>(random_bits(1, index) % rows));
    return sample;
  }

  void check(WeightFormat format, const std::vector<int64_t>& parts, int64_t columns, bool float_output,
             const std::vector<int64_t>& token_counts = {1, 8, 130}) {
    const LinearProblem problem{generated_weights({format, 1, 0, columns}, 1, parts)};
    LinearProblem sampled;
    std::vector<int64_t> outputs;
    int64_t first_row = 0;
    for (const WeightMatrix& matrix : problem.weights.stack.matrices) {
      const std::vector<int64_t> rows = sample_rows(matrix.rows);
      sampled.weights.add(generate_rows(matrix, rows));
      for (const int64_t row : rows) outputs.push_back(first_row + row);
      first_row += matrix.rows;
    }
    const HostMatrix input = random_matrix(token_counts.back(), columns, 2);
    const HostMatrix& expected =
        shared_result([&] { return LinearRunner(reference_target<LinearOp>(), sampled).run(input); });
    const LinearOp op = problem.op();
    const LinearRunner runner(target(), problem);
    for (const int64_t tokens : token_counts) {
      if (!admits(op, tokens)) continue;
      const HostMatrix output = runner.run(input.first_rows(tokens), {.float_output = float_output});
      EXPECT_TRUE(is_close(output.select_columns(outputs), expected.first_rows(tokens), tolerance(op)))
          << op.describe() << ", " << tokens << " token(s), sampled columns";
      EXPECT_TRUE(is_close(output, output, 0)) << op.describe() << " left some outputs unwritten";
    }
  }
};

TEST_P(LinearRealShape, Qwen3Attention) {
  check(kNvfp4, {4096, 512, 512}, 2048, false);
  check(kNvfp4, {2048}, 4096, false);
}

TEST_P(LinearRealShape, GptOssAttention) {
  check(kBFloat16, {4096, 512, 512}, 2880, false);
  check(kBFloat16, {2880}, 4096, false);
}

TEST_P(LinearRealShape, Routers) {
  check(kBFloat16, {128}, 2048, true);
  check(kBFloat16, {32}, 2880, true);
}

TEST_P(LinearRealShape, Qwen3Head) { check(kBFloat16, {151936}, 2048, true, {1, 9}); }
TEST_P(LinearRealShape, GptOssHead) { check(kBFloat16, {201088}, 2880, true, {1, 9}); }

NYBBLE_TEST_AGAINST_REFERENCE(LinearRealShape, LinearOp);

class MoeRealShape : public MoeTest {
 protected:
  void check(const MoeProblem& problem) {
    const MoeOp op = problem.op();
    const std::vector<int64_t> sample = {0, 1, 4, 7, 20, 32, 77, 129, 600, 1023};
    const MoeInputs inputs = MoeInputs::random(op, sample.back() + 1);
    const HostMatrix& expected = shared_result(
        [&] { return MoeRunner(reference_target<MoeOp>(), problem).run(inputs.select_rows(sample)); });
    const MoeRunner runner(target(), problem);
    for (const int64_t tokens : {1, 8, 33, 130, 1024}) {
      if ((tokens > 130 && backend() != Backend::kCuda) || !admits(op, tokens)) continue;
      const std::span rows(sample.begin(), std::ranges::lower_bound(sample, tokens));
      const HostMatrix output = runner.run(inputs.first_rows(tokens));
      EXPECT_TRUE(is_close(output.select_rows(rows), expected.first_rows(std::ssize(rows)), tolerance(op)))
          << op.describe() << ", " << tokens << " token(s), sampled rows";
      EXPECT_TRUE(is_close(output, output, 0)) << op.describe() << " left some outputs unwritten";
    }
  }
};

TEST_P(MoeRealShape, Qwen3) { check(generated_moe({128, 8, 2048, 768}, kNvfp4)); }
TEST_P(MoeRealShape, GptOss) { check(like_gpt_oss(generated_moe({32, 4, 2880, 2880}, kMxfp4), 7)); }

NYBBLE_TEST_AGAINST_REFERENCE(MoeRealShape, MoeOp);

}  // namespace
}  // namespace nybble::test
