// Planning and refusals for mHC and the quantisers.
#include <gmock/gmock.h>

#include "nybble/layers/operation.h"
#include "nybble/plan/presets.h"
#include "tests/support/devices.h"

namespace nybble {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Every device at hand or in a preset, and each GPU again with only 99 KiB of shared memory.
std::vector<DeviceDescription> devices() {
  std::vector<DeviceDescription> found;
  for (const Backend backend : {Backend::kReference, Backend::kCpu, Backend::kCuda}) {
    if (!test::why_unavailable(backend)) found.push_back(test::shared_device(backend).description());
  }
  for (const std::string_view name : preset_names()) {
    if (name == "t4") continue;  // nothing runs on it
    found.insert(found.end(), 2, describe_device(name));
    found.back().shared_memory_per_block = 99 << 10;
  }
  return found;
}

// Each of the catalogue's kernels, and one that it lacks, which stands for the operation being switched off.
template <class Op>
std::vector<std::string> choices_for() {
  std::vector<std::string> names = {"none"};
  for (const Kernel<Op>& kernel : catalogue().kernels<Op>()) names.emplace_back(kernel.name);
  return names;
}

std::vector<std::string_view> fused_kernels(int64_t hidden, const DeviceDescription& device,
                                            const PlanOptions& options = {}) {
  const Operation<MhcPostPreOp> fused({{hidden}}, device, options);
  std::vector<std::string_view> kernels;
  for (const int64_t tokens : {1, 32, 65, 2048})
    kernels.push_back(fused.plan().range_for(tokens).chosen().kernel);
  return kernels;
}

TEST(FusedMhcPlan, IgnoresWhatIsChosenForTheStandAloneKernels) {
  for (const DeviceDescription& device : devices()) {
    for (const int64_t hidden : {64, 4096, 7168}) {
      SCOPED_TRACE(concat(device.name, ", ", device.shared_memory_per_block, " bytes, hidden ", hidden));
      EXPECT_THROW(Operation<MhcPreOp>({{hidden}}, device, {.kernels = {{"mhc_pre", "none"}}}), Error);
      const auto unforced = fused_kernels(hidden, device);
      for (const std::string& pre : choices_for<MhcPreOp>()) {
        for (const std::string& post : choices_for<MhcPostOp>()) {
          EXPECT_EQ(fused_kernels(hidden, device, {.kernels = {{"mhc_pre", pre}, {"mhc_post", post}}}),
                    unforced);
        }
      }
    }
  }
}

TEST(FusedMhcPlan, HasOneLaunchForFewTokensAndForManyWhereClustersFit) {
  DeviceDescription small = describe_device("h100");
  small.shared_memory_per_block = 99 << 10;
  for (const int64_t hidden : {4096, 7168}) {
    EXPECT_THAT(fused_kernels(hidden, describe_device("h100")),
                ElementsAre("cuda_mhc_post_pre_cluster", "cuda_mhc_post_pre_cluster",
                            "cuda_mhc_post_pre_persistent", "cuda_mhc_post_pre_persistent"));
    EXPECT_THAT(fused_kernels(hidden, describe_device("a100")), Each("cuda_mhc_post_pre_split"));
    EXPECT_THAT(fused_kernels(hidden, small), Each("cuda_mhc_post_pre_split"));
  }
}

TEST(FusedMhcPlan, AGpuRefusesASinkhornEpsilonOfZero) {
  const auto plan = [] {
    Operation<MhcPostPreOp>({{4096}, {.sinkhorn_epsilon = 0}}, describe_device("h100"), {});
  };
  EXPECT_THAT(plan, ThrowsMessage<Error>(HasSubstr("needs a Sinkhorn epsilon of at least")));
}

TEST(FusedMhcPlan, ABackEndWithoutKernelsSaysSo) {
  const auto plan = [] { plan_operation<MhcPostPreOp>({}, {{4096}}, describe_device("h100"), {}); };
  EXPECT_THAT(plan, ThrowsMessage<Error>(HasSubstr("the cuda back end does not have this operation")));
}

template <class Op>
void expect_refusal(const Op& op, const typename Op::Arguments& arguments, const char* complaint) {
  EXPECT_THAT([&] { op.validate(arguments, describe_device("reference")); },
              ThrowsMessage<Error>(HasSubstr(complaint)));
}

TEST(FusedArguments, WrongOnesAreNamed) {
  std::vector<float> memory(2);
  const auto matrix = [&](DType dtype, int64_t columns) {
    return MatrixView::dense(memory.data(), dtype, 2, columns);
  };
  const MatrixView collapsed = matrix(DType::kBFloat16, 16);
  const MatrixView residual = matrix(DType::kBFloat16, 64);
  const MhcMixing mixing{matrix(DType::kFloat32, 4), matrix(DType::kFloat32, 16)};
  const MhcWeights weights{memory.data(), memory.data(), memory.data()};

  expect_refusal(MhcPostOp{{16}}, {collapsed, residual, mixing, residual}, "output must not be residual");
  expect_refusal(MhcPreOp{{16}}, {collapsed, weights, mixing, collapsed}, "residual must be [2, 64]");
  expect_refusal(MhcPreOp{{16}}, {residual, {}, mixing, collapsed}, "weights.projection is null");
  expect_refusal(MhcHeadOp{{16}, {.rms_epsilon = -1}}, {residual, weights, collapsed}, "rms_epsilon");

  auto* bytes = reinterpret_cast<uint8_t*>(memory.data());
  const QuantizeOp nvfp4{{BlockFormat::kNvfp4, 16}};
  expect_refusal(QuantizeOp{{BlockFormat::kMxfp4, 16}}, {collapsed, {bytes, bytes, 128}}, "multiple of 32");
  expect_refusal(nvfp4, {collapsed, {bytes, bytes, 2, memory.data()}},
                 "scale_rows must be a multiple of 128");
  expect_refusal(nvfp4, {collapsed, {bytes, bytes, 128}}, "global_scales must be given");
}

}  // namespace
}  // namespace nybble
