// What only the CPU back end promises.
#include "nybble/core/parallel_for.h"
#include "tests/backends/product_runs.h"

namespace nybble::test {
namespace {

// Runs with one thread, and then with more than there are tiles for.
template <class Run>
void expect_same_on_any_thread_count(const Run& run) {
  const int usual = thread_count();
  set_thread_count(1);
  const HostMatrix alone = run();
  for (const int threads : {3, 16}) {
    set_thread_count(threads);
    EXPECT_TRUE(is_close(run(), alone, 0)) << threads << " threads";
  }
  set_thread_count(usual);
}

using CpuLinear = LinearTest;

TEST_P(CpuLinear, TakesAnyBFloat16Width) {
  for (const int64_t columns : {1, 13, 101}) {
    expect_agreement({random_weights({WeightFormat::kBFloat16, 1, 37, columns}, 1)}, {1, 7});
  }
}

TEST_P(CpuLinear, BitsDependOnNeitherThreadsNorBatch) {
  const HostMatrix input = random_matrix(65, 672, 1);
  for (const WeightFormat format : kResidentFormats) {
    const LinearRunner runner(target(), {random_weights({format, 1, 400, 672, true}, 2).with_bias()});
    expect_same_on_any_thread_count([&] { return runner.run(input); });
    EXPECT_TRUE(is_close(runner.run(input.first_rows(1)), runner.run(input).first_rows(1), 0));
  }
}

using CpuMoe = MoeTest;

TEST_P(CpuMoe, BitsDependOnNeitherThreadsNorBatch) {
  for (const WeightFormat format : kResidentFormats) {
    const MoeProblem problem = like_gpt_oss(random_moe({8, 4, 352, 160}, format), 7);
    const MoeRunner runner(target(), problem);
    const MoeInputs inputs = MoeInputs::random(problem.op(), 130);
    expect_same_on_any_thread_count([&] { return runner.run(inputs); });
    EXPECT_TRUE(is_close(runner.run(inputs.first_rows(1)), runner.run(inputs).first_rows(1), 0));
  }
}

NYBBLE_TEST_ON_BACKENDS(CpuLinear, LinearOp, Backend::kCpu);
NYBBLE_TEST_ON_BACKENDS(CpuMoe, MoeOp, Backend::kCpu);

}  // namespace
}  // namespace nybble::test
