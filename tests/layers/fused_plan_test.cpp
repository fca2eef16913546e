// Planning and refusals for mHC and the quantisers.
#include <gmock/gmock.h>

#include "nybble/layers/operation.h"
#include "tests/support/devices.h"

namespace nybble {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// A kernel that no catalogue has stands for the stand-alone operation being switched off.
TEST(FusedMhcPlan, IgnoresWhatIsChosenForTheStandAloneKernels) {
  for (const Backend backend : {Backend::kReference, Backend::kCpu}) {
    if (test::why_unavailable(backend)) continue;
    const DeviceDescription& device = test::shared_device(backend).description();
    const MhcShape shape{7168};
    const auto choice = [&](const PlanOptions& options) {
      return Operation<MhcPostPreOp>({shape}, device, options).plan().range_for(32).chosen().kernel;
    };
    const PlanOptions no_pre{.kernels = {{"mhc_pre", "none"}}};
    const PlanOptions neither{.kernels = {{"mhc_pre", "none"}, {"mhc_post", "none"}}};
    EXPECT_THROW(Operation<MhcPreOp>({shape}, device, no_pre), Error);
    EXPECT_EQ(choice(no_pre), choice({}));
    EXPECT_EQ(choice(neither), choice({}));
  }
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
