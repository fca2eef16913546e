#include "nybble/plan/planner.h"

#include <gmock/gmock.h>

#include "nybble/ops/sample.h"

namespace nybble {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

using Kernels = std::vector<Kernel<SampleOp>>;

const DeviceDescription kDevice{.name = "a test GPU",
                                .backend = Backend::kCuda,
                                .features = {Feature::kBFloat16Mma},
                                .shared_memory_per_block = 1000};

Assessment cheap_for_few(const SampleOp& /*op*/, int64_t tokens, const DeviceDescription& /*device*/) {
  return {.microseconds = static_cast<double>(tokens), .workspace_bytes = 100 * tokens};
}

Assessment cheap_for_many(const SampleOp& /*op*/, int64_t tokens, const DeviceDescription& /*device*/) {
  return {.microseconds = 16.5, .workspace_bytes = tokens};
}

Assessment free_but_unfit(const SampleOp& /*op*/, int64_t /*tokens*/, const DeviceDescription& /*device*/) {
  return {.shared_memory_bytes = 1001, .reasons = {"dislikes the shape"}};
}

const Kernels kKernels = {{"unfit", Backend::kCuda, {Feature::kWarpgroupMma}, free_but_unfit},
                          {"on_the_host", Backend::kCpu, {}, cheap_for_few},
                          {"few", Backend::kCuda, {Feature::kBFloat16Mma}, cheap_for_few},
                          {"many", Backend::kCuda, {}, cheap_for_many}};

OperationPlan plan(const PlanOptions& options, const Kernels& kernels = kKernels) {
  return plan_operation<SampleOp>(kernels, {.vocabulary = 10}, kDevice, options);
}

TEST(Planner, ChoosesTheCheapestKernelForEachRange) {
  const OperationPlan planned = plan({.max_tokens = 100});
  ASSERT_EQ(planned.ranges.size(), 2);
  EXPECT_EQ(planned.range_for(1).chosen().kernel, "few");
  EXPECT_EQ(planned.range_for(16).chosen().kernel, "few");
  EXPECT_EQ(planned.range_for(17).chosen().kernel, "many");
  EXPECT_EQ(planned.range_for(17).first_tokens, 17);
  EXPECT_EQ(planned.range_for(17).last_tokens, 100);
  EXPECT_EQ(planned.range_for(17).chosen().catalogue_index, 3);
}

TEST(Planner, WorkspaceCoversTheHungriestRange) {
  EXPECT_EQ(plan({.max_tokens = 100}).workspace_bytes(), 1600);
}

TEST(Planner, KeepsEveryReasonForARejection) {
  const OperationPlan planned = plan({.max_tokens = 1});
  const std::vector<Candidate>& candidates = planned.range_for(1).candidates;
  ASSERT_EQ(candidates.size(), 3);  // other back ends' kernels are not candidates
  EXPECT_THAT(candidates.back().assessment.reasons,
              ElementsAre("dislikes the shape", AllOf(HasSubstr("wgmma"), HasSubstr("a test GPU")),
                          AllOf(HasSubstr("1001"), HasSubstr("1000"))));
}

TEST(Planner, HonoursTheUsersChoiceAndSaysSo) {
  const OperationPlan planned = plan({.max_tokens = 100, .kernels = {{"sample", "few"}}});
  ASSERT_EQ(planned.ranges.size(), 1);
  EXPECT_EQ(planned.ranges[0].chosen().kernel, "few");
  EXPECT_THAT(planned.ranges[0].candidates.back().assessment.reasons, ElementsAre("the user chose few"));
}

TEST(Planner, RefusesAChoiceThatCannotRun) {
  EXPECT_THAT(
      [] {
        plan({.kernels = {{"sample", "unfit"}}});
      },
      ThrowsMessage<Error>(
          testing::AllOf(HasSubstr("unfit: dislikes the shape"), testing::Not(HasSubstr("the user chose")))));
  EXPECT_THAT(
      [] {
        plan({.kernels = {{"sample", "on_the_host"}}});
      },
      ThrowsMessage<Error>(AllOf(HasSubstr("'on_the_host'"), HasSubstr("unfit, few, many"))));
}

TEST(Planner, RefusesWhenNoKernelFits) {
  EXPECT_THAT([] { plan({}, {kKernels[0]}); },
              ThrowsMessage<Error>(AllOf(HasSubstr("vocabulary 10"), HasSubstr("dislikes the shape"))));
}

TEST(Planner, RefusesMoreTokensThanWerePlanned) {
  EXPECT_THAT([] { return plan({.max_tokens = 5}).range_for(6).last_tokens; },
              ThrowsMessage<Error>(HasSubstr("at most 5 tokens")));
}

}  // namespace
}  // namespace nybble
