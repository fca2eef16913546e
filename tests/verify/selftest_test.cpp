#include "nybble/verify/selftest.h"

#include <gmock/gmock.h>

#include "nybble/backends/host/routing.h"
#include "nybble/engine/checked_device.h"
#include "nybble/engine/fallbacks.h"
#include "nybble/verify/first_use.h"
#include "nybble/verify/problems.h"
#include "nybble/verify/trial_arguments.h"
#include "tests/support/devices.h"

namespace nybble::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::Optional;
using verify::KernelReport;

const LinearOp kLinear{{WeightFormat::kNvfp4, 1, 64, 64}};
const Kernel<LinearOp> kSound = catalogue().kernels<LinearOp>().front();
int launches = 0;

// The reference's kernel, then `kSpoil` on its output. It claims to be quicker.
template <void (*kSpoil)(const MatrixView&)>
Kernel<LinearOp> spoiled(std::string_view name) {
  return {.name = name,
          .assess =
              [](const LinearOp& op, int64_t tokens, const DeviceDescription& device) {
                Assessment assessment = kSound.assess(op, tokens, device);
                assessment.microseconds = -1;
                return assessment;
              },
          .launch =
              [](const LinearOp& op, const LinearOp::Arguments& arguments, const LaunchContext& context) {
                ++launches;
                kSound.launch(op, arguments, context);
                kSpoil(arguments.output);
              }};
}

void leave(const MatrixView&) {}
void drop_last_row_of_many(const MatrixView& output) {
  if (output.rows > 1) std::fill_n(output.row<float>(output.rows - 1), output.columns, 0);
}
void write_one_nan(const MatrixView& output) { *output.row<float>(0) = NAN; }
void refuse_to_launch(const MatrixView&) { fail("too many registers"); }

Catalogue catalogue_of(std::initializer_list<Kernel<LinearOp>> kernels) {
  Catalogue listed;
  for (const Kernel<LinearOp>& kernel : kernels) listed.add(kernel);
  return listed;
}

DeviceDescription untested(std::string_view name) {
  DeviceDescription device = describe_device(name);
  device.run_on_hardware = false;
  return device;
}

class Selftest : public testing::TestWithParam<Backend> {};
INSTANTIATE_TEST_SUITE_P(, Selftest, testing::Values(Backend::kCpu, Backend::kCuda),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST_P(Selftest, EveryKernelThatTheDeviceHasPasses) {
  if (const auto reason = why_unavailable(GetParam())) GTEST_SKIP() << *reason;
  const std::vector<KernelReport> reports = verify::selftest(shared_device(GetParam()));
  EXPECT_GE(reports.size(), Catalogue::operation_names().size());
  for (const KernelReport& report : reports) {
    EXPECT_EQ(report.failure, std::nullopt) << report.kernel;
    EXPECT_EQ(report.cases > 0, report.reasons.empty()) << report.kernel;
  }
}

TEST(Faults, AreEachReportedWithTheirCase) {
  const std::vector<KernelReport> reports =
      verify::selftest(shared_device(Backend::kReference), {.token_counts = {1, 9}},
                       catalogue_of({spoiled<drop_last_row_of_many>("short"), spoiled<write_one_nan>("nan"),
                                     spoiled<refuse_to_launch>("refused"), spoiled<leave>("sound")}));
  ASSERT_EQ(reports.size(), 4);
  EXPECT_THAT(reports[0].failure,
              Optional(HasSubstr("nvfp4 1056 -> 200, 9 token(s): the relative error is 0.3")));
  EXPECT_THAT(reports[1].failure, Optional(HasSubstr("error is nan")));
  EXPECT_THAT(reports[2].failure, Optional(HasSubstr("too many registers")));
  EXPECT_EQ(reports[3].failure, std::nullopt);
}

TEST(Faults, AKernelThatDoesNothingFailsForEveryOperation) {
  Catalogue idle;
  catalogue().for_each_operation([&]<class Op>(std::span<const Kernel<Op>> kernels) {
    Kernel<Op> kernel = kernels.front();
    kernel.launch = [](const Op&, const typename Op::Arguments&, const LaunchContext&) {};
    idle.add(kernel);
  });
  const auto reports = verify::selftest(shared_device(Backend::kReference), {.token_counts = {1}}, idle);
  EXPECT_EQ(reports.size(), Catalogue::operation_names().size());
  for (const KernelReport& report : reports) EXPECT_TRUE(report.failure) << report.kernel;
}

TEST(Problems, ReachEveryGpuKernel) {
  DeviceDescription with_everything = describe_device("h100");
  with_everything.features.insert({Feature::kBlockScaledMma, Feature::kFp8Mma, Feature::kTensorMemoryMma});
  for (const KernelReport& report : verify::list_kernels(with_everything)) {
    EXPECT_THAT(report.reasons, IsEmpty()) << report.kernel;
  }
}

// Host memory that holds no weights, under a GPU's description.
class PretendGpu final : public Device {
 public:
  [[nodiscard]] const DeviceDescription& description() const override { return description_; }
  [[nodiscard]] void* stream() const override { return nullptr; }
  [[nodiscard]] int64_t free_memory() const override { return host_.free_memory(); }
  Buffer allocate(int64_t bytes, std::string_view purpose) override {
    require(!full, "out of memory");
    return host_.allocate(bytes, purpose);
  }
  void upload(void* target, const void* source, int64_t bytes) override {
    host_.upload(target, source, bytes);
  }
  void download(void* target, const void* source, int64_t bytes) override { upload(target, source, bytes); }
  void synchronize() override { require(!broken, "an illegal instruction"); }
  Buffer allocate_staging(int64_t bytes) override { return host_.allocate_staging(bytes); }
  void queue_copy(const RowCopy& copy) override { host_.queue_copy(copy); }
  Fence queue_fence() override { return host_.queue_fence(); }
  void pack(const WeightMatrix&, const PackedWeight&, int64_t, int64_t) override {}
  Graph capture(std::function<void()> work) override { return work; }
  std::optional<int64_t> count_launches(const std::function<void()>& /*work*/) override { return {}; }
  double time_microseconds(const std::function<void()>&) override { return 0; }
  MeasuredLimits measure_limits() override { return {}; }

  bool broken = false;
  bool full = false;

 private:
  DeviceDescription description_ = describe_device("h100");
  Device& host_ = shared_device(Backend::kReference);
};

TEST(Problems, MeetAGpusRulesForArguments) {
  PretendGpu gpu;
  catalogue().for_each_operation([&]<class Op>(std::span<const Kernel<Op>> kernels) {
    for (const verify::Problem<Op>& problem : verify::problems<Op>()) {
      const auto takes = [&](const Kernel<Op>& kernel) {
        return kernel.backend == Backend::kCuda &&
               assess(kernel, problem.op, 3, gpu.description()).reasons.empty();
      };
      if (std::ranges::none_of(kernels, takes)) continue;
      verify::Trial trial(gpu, 3, problem.float16 ? DType::kFloat16 : DType::kBFloat16);
      EXPECT_NO_THROW(problem.op.validate(verify::arguments(problem.op, trial), gpu.description()))
          << Op::kName << " " << problem.op.describe();
    }
  });
}

TEST(Faults, OneThatBreaksTheDeviceEndsTheRun) {
  static PretendGpu gpu;
  Kernel<LinearOp> kernel =
      *std::ranges::find(catalogue().kernels<LinearOp>(), "cuda_linear_tiled_16", &Kernel<LinearOp>::name);
  kernel.launch = [](const LinearOp&, const LinearOp::Arguments&, const LaunchContext&) {
    gpu.broken = true;
    gpu.synchronize();
  };
  gpu.broken = false;
  EXPECT_THAT(
      [&] { verify::selftest(gpu, {}, catalogue_of({kernel})); },
      testing::ThrowsMessage<Error>(HasSubstr("cuda_linear_tiled_16 left NVIDIA H100 80GB HBM3 unusable")));
}

TEST(Faults, AFullDeviceIsNotBlamedOnTheKernel) {
  PretendGpu gpu;
  gpu.full = true;
  EXPECT_THAT([&] { verify::selftest(gpu, {.kernels = {"cuda_rope"}}); },
              testing::ThrowsMessage<Error>(testing::StrEq("out of memory")));
}

TEST(FirstUse, AFailedKernelIsRejectedWithTheReason) {
  const Catalogue kernels = catalogue_of({spoiled<drop_last_row_of_many>("quick"), kSound});
  FirstUseCheck check(untested("reference"), kernels);
  const auto plan = [&](const PlanOptions& options) {
    return plan_operation(kernels.kernels<LinearOp>(), kLinear, check.device(), options);
  };
  EXPECT_FALSE(check.passes(plan({})));
  const OperationPlan second = plan({});
  EXPECT_TRUE(check.passes(second));
  EXPECT_EQ(second.range_for(1).chosen().kernel, kSound.name);
  EXPECT_THAT(second.range_for(1).candidates.back().assessment.reasons,
              testing::ElementsAre(HasSubstr("failed its check on reference")));
  EXPECT_THAT(
      [&] {
        plan({.kernels = {{"linear", "quick"}}});
      },
      testing::ThrowsMessage<Error>(HasSubstr("failed its check")));
  EXPECT_THAT(fallback_warnings({.device = "reference"}, check.device(), {}),
              testing::Contains(HasSubstr("quick is not used")));
}

// As if its tiles held 128 rows, or it took an expert's place from the one before.
TEST(FirstUse, GivesOneExpertManyRowsBesideAnEmptyOne) {
  static const Kernel<MoeOp> kReference = catalogue().kernels<MoeOp>().front();
  Kernel<MoeOp> kernel = kReference;
  kernel.launch = [](const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
    std::vector<int64_t> rows(op.experts());
    std::vector<host::ExpertChoice> slots(op.slots());
    for (int64_t token = 0; token < arguments.tokens(); ++token) {
      host::fill_slots(op, arguments.router, token, slots.data());
      for (const host::ExpertChoice& slot : slots) ++rows[slot.expert];
    }
    const auto is_crowded = [](int64_t first, int64_t next) { return first > 128 && next == 0; };
    require(std::ranges::adjacent_find(rows, is_crowded) == rows.end(), "crowded");
    kReference.launch(op, arguments, context);
  };
  Catalogue kernels;
  kernels.add(kernel);
  FirstUseCheck check(untested("reference"), kernels);
  const MoeOp layer = verify::problems<MoeOp>().front().op;
  EXPECT_FALSE(check.passes(plan_operation(kernels.kernels<MoeOp>(), layer, check.device(), {})));
  EXPECT_THAT(check.device().failed_kernels.at(std::string(kernel.name)), HasSubstr("crowded"));
}

TEST(FirstUse, RunsOnceAndOnlyOnUntestedDevices) {
  const Catalogue kernels = catalogue_of({spoiled<leave>("counted")});
  const OperationPlan plan = plan_operation(kernels.kernels<LinearOp>(), kLinear, untested("reference"), {});
  launches = 0;
  EXPECT_TRUE(FirstUseCheck(describe_device("reference"), kernels).passes(plan));
  EXPECT_EQ(launches, 0);
  FirstUseCheck check(untested("reference"), kernels);
  EXPECT_TRUE(check.passes(plan));
  EXPECT_GT(std::exchange(launches, 0), 0);
  EXPECT_TRUE(check.passes(plan));
  EXPECT_EQ(launches, 0);
}

TEST(FirstUse, AWholeModelsKernelsPass) {
  const Model model = open_model("gpt-oss-20b", {.generate_weights = true});
  int plans = 0;
  const DeviceDescription checked = checked_device(untested("auto"), [&](const DeviceDescription& device) {
    ++plans;
    return plan_program(model, {}, device);
  });
  EXPECT_THAT(checked.failed_kernels, IsEmpty());
  EXPECT_EQ(plans, 1);
}

}  // namespace
}  // namespace nybble::test
