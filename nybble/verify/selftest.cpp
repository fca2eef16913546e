#include "nybble/verify/selftest.h"

#include <algorithm>
#include <iomanip>
#include <map>

#include "nybble/layers/operation.h"
#include "nybble/layers/with_activations.h"
#include "nybble/verify/problems.h"
#include "nybble/verify/relative_error.h"
#include "nybble/verify/trial_arguments.h"

namespace nybble::verify {
namespace {

using Results = std::vector<std::vector<float>>;

template <class Op, class... Others>
constexpr bool kIsOneOf = (std::is_same_v<Op, Others> || ...);

// Token ids and quantised bytes are compared as numbers.
template <class Op>
double tolerance_of(const Op& op, const Assessment& assessment) {
  if constexpr (kIsOneOf<Op, SampleOp, AcceptOp, GatherOp, FetchExpertsOp, EmbeddingOp, SelectEntriesOp>)
    return 0;
  // Back ends' exponentials differ in their last bits, which moves a rare value into the next code.
  if constexpr (kIsOneOf<Op, QuantizeOp>) return op.silu_and_mul ? 0.01 : 0;
  if constexpr (kIsOneOf<Op, MhcPreOp, MhcPostOp, MhcPostPreOp, MhcHeadOp, MhcSinkhornOp>) return 0.004;
  if (assessment.quantizes_activations) return 0.01;
  return assessment.precision.find("int8") != std::string_view::npos ? 0.02 : 0.005;
}

// A launch with its memory in place. What fails before run(), as when memory runs out, is not the kernel's
// fault.
template <class Op>
class PreparedLaunch {
 public:
  PreparedLaunch(const Kernel<Op>& kernel, const Problem<Op>& problem, int64_t tokens, Device& device)
      : kernel_(&kernel),
        op_(problem.op),
        trial_(device, tokens, problem.float16 ? DType::kFloat16 : device.description().activation_dtype()),
        arguments_(arguments(op_, trial_)),
        context_(trial_.context(kernel.assess(op_, tokens, device.description()).workspace_bytes)) {
    op_.validate(arguments_, device.description());
  }

  [[nodiscard]] Results run() const {
    kernel_->launch(op_, arguments_, context_);
    return trial_.results();
  }

 private:
  const Kernel<Op>* kernel_;
  Op op_;
  Trial trial_;
  typename Op::Arguments arguments_;
  LaunchContext context_;
};

// One problem at one token count. The reference runs once for all the kernels.
template <class Op>
class Case {
 public:
  Case(const Problem<Op>& problem, int64_t tokens) : problem_(problem), tokens_(tokens) {}

  void check(const Kernel<Op>& kernel, Device& device, KernelReport& report) {
    const Assessment assessment = assess(kernel, problem_.op, tokens_, device.description());
    if (report.failure || !assessment.reasons.empty()) return;
    const Results& expected = reference_results(assessment.quantizes_activations);
    const PreparedLaunch launch(kernel, problem_, tokens_, device);
    ++report.cases;
    try {
      record(launch.run(), expected, tolerance_of(problem_.op, assessment), report);
    } catch (const Error& error) {
      report.failure = concat(describe(), ": ", error.what());
      require(still_works(device), kernel.name, " left ", device.description().name, " unusable (",
              *report.failure, ")");
    }
  }

 private:
  static bool still_works(Device& device) {
    try {
      device.synchronize();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  const Results& reference_results(bool quantized) {
    Results& results = reference_results_[quantized];
    if (!results.empty()) return results;
    Op op = problem_.op;
    if constexpr (kIsOneOf<Op, LinearOp, MoeOp>) {
      if (!quantized) op = with_activations(op, Activations::kAsGiven);
    }
    const auto& reference =
        *std::ranges::find(catalogue().kernels<Op>(), Backend::kReference, &Kernel<Op>::backend);
    return results = PreparedLaunch(reference, Problem<Op>{op}, tokens_, *open_device("reference")).run();
  }

  void record(const Results& actual, const Results& expected, double tolerance, KernelReport& report) const {
    for (size_t index = 0; index < expected.size() && !report.failure; ++index) {
      const double error = relative_error(actual[index], expected[index]);
      if (!(error <= tolerance)) {
        report.failure = concat(describe(), ": the relative error is ", std::setprecision(2), error,
                                ", and at most ", tolerance, " is allowed");
      }
      const bool nearer = error * report.tolerance > report.error * tolerance;
      if (report.failure || nearer || report.error == 0) {
        report.error = error;
        report.tolerance = tolerance;
      }
    }
  }

  [[nodiscard]] std::string describe() const {
    return concat(problem_.op.describe(), problem_.float16 ? ", fp16" : "", ", ", tokens_, " token(s)");
  }

  Problem<Op> problem_;
  int64_t tokens_;
  std::map<bool, Results> reference_results_;
};

template <class Op>
std::vector<std::string> reasons_against_every_problem(const Kernel<Op>& kernel,
                                                       const DeviceDescription& device) {
  Assessment of_device;
  apply_gates(kernel.name, kernel.features, device, of_device);
  if (of_device.refused_by_device) return of_device.reasons;
  std::vector<std::vector<std::string>> lists;
  for (const Problem<Op>& problem : problems<Op>())
    lists.push_back(assess(kernel, problem.op, 1, device).reasons);
  return *std::ranges::min_element(lists, {}, &std::vector<std::string>::size);
}

template <class Op>
void check_operation(std::span<const Kernel<Op>> kernels, Device& device, const SelftestOptions& options,
                     std::vector<KernelReport>& reports) {
  for (const Problem<Op>& problem : problems<Op>()) {
    if (problem.float16 && device.description().backend != Backend::kCuda) continue;
    for (const int64_t tokens : options.token_counts) {
      Case<Op> shared(problem, tokens);
      for (const Kernel<Op>& kernel : kernels) {
        const auto report = std::ranges::find(reports, kernel.name, &KernelReport::kernel);
        if (report != reports.end()) shared.check(kernel, device, *report);
      }
    }
  }
}

}  // namespace

std::vector<KernelReport> list_kernels(const DeviceDescription& device, const Catalogue& kernels) {
  std::vector<KernelReport> reports;
  kernels.for_each_operation([&]<class Op>(std::span<const Kernel<Op>> list) {
    for (const Kernel<Op>& kernel : list) {
      if (kernel.backend != device.backend) continue;
      reports.push_back({Op::kName, kernel.name, reasons_against_every_problem(kernel, device)});
    }
  });
  return reports;
}

std::vector<KernelReport> selftest(Device& device, const SelftestOptions& options, const Catalogue& kernels) {
  std::vector<KernelReport> reports = list_kernels(device.description(), kernels);
  std::erase_if(reports, [&](const KernelReport& report) {
    return !options.kernels.empty() && !options.kernels.contains(report.kernel);
  });
  int64_t done = 0;
  kernels.for_each_operation([&]<class Op>(std::span<const Kernel<Op>> list) {
    check_operation(list, device, options, reports);
    if (options.progress) options.progress(++done, std::ssize(Catalogue::operation_names()));
  });
  return reports;
}

}  // namespace nybble::verify
