// The conformance suite runs every kernel in the catalogue, so a new kernel needs no new test. A test's name
// ends with its kernel's. Tests with "RealShape" or "Large" in their names are too slow for a sanitizer.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <any>
#include <array>
#include <map>
#include <set>
#include <string>

#include "tests/support/devices.h"
#include "tests/support/rig.h"

namespace nybble::test {

// Either side of the sizes at which kernels start another tile.
constexpr std::array<int64_t, 13> kTokenCounts = {1, 2, 3, 7, 8, 9, 16, 17, 33, 64, 65, 130, 300};

// Relative L2 errors against the reference.
constexpr double kBFloat16Tolerance = 0.005;
constexpr double kFloat16Tolerance = 0.001;   // one rounding to bf16 gives 0.0017
constexpr double kQuantizedTolerance = 0.01;  // against the reference that quantises alike
constexpr double kInt8Tolerance = 0.02;
constexpr double kFloatTolerance = 1e-5;

// A kernel, and the device that it runs on.
template <class Op>
struct Target {
  const Kernel<Op>* kernel = nullptr;

  [[nodiscard]] Device& device() const { return shared_device(kernel->backend); }
  friend std::ostream& operator<<(std::ostream& out, const Target& target) {
    return out << target.kernel->name;
  }
};

template <class Op>
std::vector<Target<Op>> targets(bool with_reference) {
  std::vector<Target<Op>> found;
  for (const Kernel<Op>& kernel : catalogue().kernels<Op>()) {
    if (with_reference || kernel.backend != Backend::kReference) found.push_back({&kernel});
  }
  return found;
}

template <class Op>
std::vector<Target<Op>> targets_on(const std::set<Backend>& backends) {
  std::vector<Target<Op>> found = targets<Op>(true);
  std::erase_if(found, [&](Target<Op> target) { return !backends.contains(target.kernel->backend); });
  return found;
}

template <class Op>
Target<Op> reference_target() {
  return {&*std::ranges::find(catalogue().kernels<Op>(), Backend::kReference, &Kernel<Op>::backend)};
}

template <class Op>
class KernelTest : public testing::TestWithParam<Target<Op>> {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable(backend())) GTEST_SKIP() << *reason;
    if (target().kernel->launch == nullptr) GTEST_SKIP() << target() << " is not compiled in";
  }

  void TearDown() override {
    if (!admitted_any_ && !rejection_.empty())
      GTEST_SKIP() << target() << " takes none of these cases: " << rejection_;
  }

  // For SetUp(). It passes on the host's back ends.
  void skip_on_gpu_without(Feature one, Feature other) {
    if (this->IsSkipped() || backend() != Backend::kCuda) return;
    const DeviceDescription& gpu = target().device().description();
    if (gpu.has(one) || gpu.has(other)) return;
    GTEST_SKIP() << "these cases need " << name_of(one) << " or " << name_of(other)
                 << "; NYBBLE_TEST_AS may stand in for a GPU with them";
  }

  [[nodiscard]] Target<Op> target() const { return this->GetParam(); }
  [[nodiscard]] Backend backend() const { return target().kernel->backend; }

  // Whether the kernel takes this problem. It may decline only what another of its back end's kernels takes.
  bool admits(const Op& op, int64_t tokens) {
    const auto reasons = reasons_against(*target().kernel, op, tokens);
    if (reasons.empty()) return admitted_any_ = true;
    rejection_ = reasons.front();
    EXPECT_TRUE(std::ranges::any_of(catalogue().kernels<Op>(),
                                    [&](const Kernel<Op>& kernel) {
                                      return kernel.backend == backend() &&
                                             reasons_against(kernel, op, tokens).empty();
                                    }))
        << "no kernel takes " << op.describe() << " at " << tokens << " tokens: " << rejection_;
    return false;
  }

  [[nodiscard]] bool quantizes_activations(const Op& op) const {
    return assess(*target().kernel, op, 1, target().device().description()).quantizes_activations;
  }

  // It follows from the precision that the kernel declares.
  [[nodiscard]] double tolerance(const Op& op, bool float16 = false) const {
    if (backend() == Backend::kCuda) {
      if (quantizes_activations(op)) return kQuantizedTolerance;
      return float16 ? kFloat16Tolerance : kBFloat16Tolerance;
    }
    const auto precision = assess(*target().kernel, op, 1, target().device().description()).precision;
    return precision.find("int8") != std::string_view::npos ? kInt8Tolerance : kFloatTolerance;
  }

  // What compute() returns. The first kernel to reach this call of this test computes it for all the others,
  // so every kernel must make the same calls, whatever it declines.
  template <class Compute>
  const auto& shared_result(const Compute& compute) {
    static std::map<std::string, std::any> results;
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    const std::string_view name = test.name();
    std::any& result =
        results[concat(test.test_suite_name(), name.substr(0, name.find('/')), shared_results_++)];
    if (!result.has_value()) result = compute();
    return std::any_cast<const decltype(compute())&>(result);
  }

 private:
  [[nodiscard]] std::vector<std::string> reasons_against(const Kernel<Op>& kernel, const Op& op,
                                                         int64_t tokens) const {
    return assess(kernel, op, tokens, target().device().description()).reasons;
  }

  bool admitted_any_ = false;
  std::string rejection_;
  int shared_results_ = 0;
};

}  // namespace nybble::test

#define NYBBLE_INSTANTIATE_FOR_KERNELS(Suite, found)    \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite); \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(found), testing::PrintToStringParamName())

// For a suite that compares kernels with the reference.
#define NYBBLE_TEST_AGAINST_REFERENCE(Suite, Op) \
  NYBBLE_INSTANTIATE_FOR_KERNELS(Suite, nybble::test::targets<Op>(false))
// For a suite whose answers are worked out independently, and so test the reference as well.
#define NYBBLE_TEST_EVERY_KERNEL(Suite, Op) \
  NYBBLE_INSTANTIATE_FOR_KERNELS(Suite, nybble::test::targets<Op>(true))
// For a suite of what only some back ends do.
#define NYBBLE_TEST_ON_BACKENDS(Suite, Op, ...) \
  NYBBLE_INSTANTIATE_FOR_KERNELS(Suite, nybble::test::targets_on<Op>({__VA_ARGS__}))
