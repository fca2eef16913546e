#include "nybble/plan/cuda_build.h"

#include <gmock/gmock.h>

#include "nybble/core/error.h"
#include "nybble/plan/presets.h"

namespace nybble {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::string code_for(const char* targets, int capability) {
  const std::optional<GpuTarget> code = CudaBuild::parse({}, targets).code_for(capability);
  return code ? code->name() : "none";
}

DeviceDescription preset(const char* name, const char* toolkit, const char* targets) {
  return find_preset(name, CudaBuild::parse(toolkit, targets)).value_or(DeviceDescription{});
}

TEST(CudaBuild, MachineCodeStaysWithinItsMajorVersion) {
  EXPECT_EQ(code_for("80-real;86-real", 89), "86-real");
  EXPECT_EQ(code_for("86-real", 80), "none");
  EXPECT_EQ(code_for("80-real", 90), "none");
  EXPECT_EQ(code_for("80-real;89-virtual", 89), "80-real");
}

TEST(CudaBuild, OnlyPortablePtxReachesLaterGenerations) {
  EXPECT_EQ(code_for("80;90a", 120), "80");
  EXPECT_EQ(code_for("80;90;90a", 90), "90a");
  EXPECT_EQ(code_for("100f", 103), "100f");
  EXPECT_EQ(code_for("100f", 120), "none");
  EXPECT_EQ(code_for("120f", 121), "120f");
  EXPECT_EQ(code_for("120a", 121), "none");
}

TEST(CudaBuild, ReadsListsAsPeopleWriteThem) {
  EXPECT_EQ(CudaBuild::parse("12.9.1", " sm_80, 90a-real ;120f").describe(),
            "CUDA 12.9, for 80;90a-real;120f");
  EXPECT_EQ(CudaBuild::parse("13").describe(), CudaBuild::parse().describe());
}

TEST(CudaBuild, RefusesWhatCannotBeBuilt) {
  for (const auto& [toolkit, targets, complaint] :
       std::vector<std::array<const char*, 3>>{{"11.8", "80", "CUDA 12.0 or later"},
                                               {"new", "80", "a version such as 12.8"},
                                               {"13.0", "hopper", "'hopper' is not one"},
                                               {"13.0", " ; ", "at least one"},
                                               {"13.0", "70", "it knows 75, 80"},
                                               {"13.0", "80a", "80a is not a target"},
                                               {"12.8", "121", "needs CUDA 12.9"},
                                               {"12.8", "120f", "needs CUDA 12.9"}}) {
    const auto parse = [version = toolkit, list = targets] { CudaBuild::parse(version, list); };
    EXPECT_THAT(parse, ThrowsMessage<Error>(HasSubstr(complaint)));
  }
}

TEST(Presets, ALaterGpuMayLackWhatAnEarlierOneHas) {
  EXPECT_TRUE(preset("h100", "13.0", "90a").has(Feature::kWarpgroupMma));
  for (const char* later : {"b200", "thor", "rtx-5090", "dgx-spark"}) {
    const DeviceDescription device = preset(later, "13.0", "100f;110;120f");
    EXPECT_TRUE(device.has(Feature::kDependentLaunch));
    EXPECT_FALSE(device.has(Feature::kWarpgroupMma));
    EXPECT_THAT(device.describe_missing(Feature::kWarpgroupMma), HasSubstr("lacks"));
  }
}

TEST(Presets, OneRemedyRestoresEveryWithheldFeature) {
  EXPECT_THAT(preset("h100", "13.0", "90").describe_missing(Feature::kWarpgroupMma),
              HasSubstr("(not compiled in: build with CUDAARCHS=90a)"));
  const DeviceDescription old_toolkit = preset("h100", "12.0", "90a");
  EXPECT_THAT(old_toolkit.withheld, ElementsAre(Feature::kDependentLaunch, Feature::kWideClusters));
  EXPECT_EQ(old_toolkit.remedy, "build with CUDAARCHS=90a and CUDA 12.3 or later");
  EXPECT_TRUE(preset("h100", "12.3", "90a").withheld.empty());
  EXPECT_EQ(preset("rtx-5090", "12.0", "80").remedy, "build with CUDAARCHS=120a and CUDA 12.8 or later");
}

TEST(Presets, AGpuWithoutCodeIsRefusedWithTheBuildFlag) {
  EXPECT_THAT(
      [] { preset("dgx-spark", "12.8", "90a;120a"); },
      ThrowsMessage<Error>(AllOf(HasSubstr("not compiled in"), HasSubstr("CUDAARCHS=121a and CUDA 12.9"))));
}

TEST(Presets, NativeFp4NeedsTheRightGpuAndATargetWithASuffix) {
  EXPECT_TRUE(preset("dgx-spark", "13.0", "120f").has(Feature::kBlockScaledMma));
  EXPECT_THAT(preset("dgx-spark", "13.0", "121").describe_missing(Feature::kBlockScaledMma),
              HasSubstr("(not compiled in: build with CUDAARCHS=121a)"));
  EXPECT_THAT(preset("b200", "13.0", "100a").describe_missing(Feature::kBlockScaledMma), HasSubstr("lacks"));
}

TEST(Presets, Tcgen05NeedsASuffixAndCutlass) {
  constexpr Feature kFeature = Feature::kTensorMemoryMma;
  EXPECT_TRUE(preset("gb300", "12.9", "100f").has(kFeature));
  EXPECT_THAT(preset("b200", "13.0", "100").describe_missing(kFeature),
              HasSubstr("build with CUDAARCHS=100a)"));
  const auto remedy = [](const std::string& targets) {
    const CudaBuild build = CudaBuild::parse("13.0", targets);
    return as_built(preset("b200", "13.0", "100a"), build.code_for(100), build.toolkit, false)
        .describe_missing(kFeature);
  };
  EXPECT_THAT(remedy("100f"), HasSubstr("(not compiled in: build with CUTLASS's headers"));
  EXPECT_THAT(remedy("100"), HasSubstr("build with CUDAARCHS=100a, and with CUTLASS's headers"));
}

TEST(Presets, AdaGetsItsFp8ProductsWithAmperesCode) {
  EXPECT_TRUE(preset("l4", "12.4", "80").has(Feature::kFp8Mma));
  EXPECT_FALSE(preset("rtx-3090", "13.0", "80").could_have(Feature::kFp8Mma));
  EXPECT_THAT(preset("l4", "12.3", "89").describe_missing(Feature::kFp8Mma), HasSubstr("CUDA 12.4 or later"));
}

TEST(Presets, TheDefaultBuildGivesEveryGpuAllItsFeatures) {
  for (const std::string_view name : preset_names()) {
    EXPECT_THAT(find_preset(name).value_or(DeviceDescription{.withheld = {Feature::kAvx2}}).withheld,
                testing::IsEmpty())
        << name;
  }
  EXPECT_THAT(preset("a100", "13.0", "75").withheld, ElementsAre(Feature::kBFloat16Mma));
}

}  // namespace
}  // namespace nybble
