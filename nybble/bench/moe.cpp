#include "nybble/bench/moe.h"

#include <algorithm>
#include <cmath>

#include "nybble/bench/moe_checker.h"
#include "nybble/bench/routing.h"
#include "nybble/bench/timing.h"
#include "nybble/bench/workspace.h"
#include "nybble/program/activation_choice.h"
#include "nybble/verify/device_matrix.h"
#include "nybble/verify/relative_error.h"

namespace nybble::bench {
namespace {

// A graph lasts at least this long, which hides the time to launch it.
constexpr double kLeastGraphMicroseconds = 3000;
// These two bind only for layers so small that a real model's would stay in the cache too.
constexpr int64_t kMostWeightSets = 64;
constexpr int64_t kMostCalls = 1024;
constexpr int64_t kMostActivations = 1 << 30;

// Of the tensor cores on quantised activations, against bf16. It is nominal: only the bf16 rate is measured.
double quantized_speedup(const MoeOp& op) { return op.gate_up.format == WeightFormat::kNvfp4 ? 4 : 2; }

Activations quantized_activations(std::string_view name, WeightFormat format,
                                  const DeviceDescription& device) {
  return name == "fp8"   ? fp8_activations_for(format, device)
         : name == "fp4" ? as_taken_by(device, Activations::kNativeFp4)
                         : Activations::kAsGiven;
}

// The type of the layer's input and output.
DType parse_dtype(std::string_view activations, const MoeOp& op, const DeviceDescription& device) {
  if (activations == "auto" || op.activations() != Activations::kAsGiven) return device.activation_dtype();
  require(activations == "bf16" || activations == "fp16",
          "activations must be auto, bf16, fp16, fp8 or fp4, not '", activations, "'");
  if (activations == "fp16")
    require(is_fp4(op.gate_up.format), "fp16 activations need nvfp4 or mxfp4 weights");
  require(device.backend == Backend::kCuda, activations, " activations need a GPU; those of ", device.name,
          " are float32");
  return activations == "fp16" ? DType::kFloat16 : DType::kBFloat16;
}

// One entry of the table: a plan, or the reason that there is none.
struct Cell {
  MoeTiming timing;
  std::optional<Operation<MoeOp>> operation = {};
};

Cell plan_cell(const MoeOp& op, const DeviceDescription& device, int64_t tokens, const std::string& kernel) {
  PlanOptions options{.max_tokens = tokens};
  if (kernel != "auto") options.kernels.emplace(MoeOp::kName, kernel);
  Cell cell{{.tokens = tokens, .kernel = kernel}};
  try {
    const Candidate& chosen = cell.operation.emplace(op, device, options).plan().range_for(tokens).chosen();
    cell.timing.kernel = chosen.kernel;
    cell.timing.precision = chosen.assessment.precision;
    cell.timing.quantizes_activations = chosen.assessment.quantizes_activations;
  } catch (const Error& error) {
    cell.timing.refusal = error.what();
  }
  return cell;
}

// [token counts][kernels]
std::vector<std::vector<Cell>> plan_table(const MoeOp& op, const DeviceDescription& device,
                                          const MoeOptions& options) {
  require(!options.tokens.empty(), "the benchmark needs at least one token count");
  const int64_t most_tokens = kMostActivations / std::max(op.hidden(), op.experts());
  for (const int64_t tokens : options.tokens) {
    require(tokens >= 1 && tokens <= most_tokens, "a token count must be from 1 to ", most_tokens,
            " for this layer, not ", tokens);
  }
  std::vector<std::vector<Cell>> table(options.tokens.size());
  for (const std::string& kernel :
       options.kernels.empty() ? std::vector<std::string>{"auto"} : options.kernels) {
    bool ever_runs = false;
    for (size_t row = 0; row < table.size(); ++row) {
      ever_runs |=
          table[row].emplace_back(plan_cell(op, device, options.tokens[row], kernel)).operation.has_value();
    }
    require(ever_runs, table.front().back().timing.refusal.value_or(""));
  }
  return table;
}

int64_t layer_bytes(const MoeOp& op) { return op.experts() * op.bytes_per_expert(); }

// The calls of one graph, which every kernel at one token count shares.
struct Calls {
  int64_t tokens = 0;
  int64_t count = 0;
  DeviceMatrix router_logits;  // [count * tokens, experts]
  double experts_touched = 0;
  MoeChecker::Expected expected = {};  // the sampled rows of the last call's output
};

class MoeBench {
 public:
  MoeBench(Device& device, const MoeOp& op, bool bias, DType dtype, int64_t most_tokens)
      : device_(device),
        op_(op),
        method_(Method::of(device)),
        // The extra set is the one in use, which does not come between two uses of itself.
        weights_(device, op, bias,
                 std::min(ceil_div(method_.cold_bytes, layer_bytes(op)) + 1, kMostWeightSets)),
        checker_(op, bias),
        input_(device, dtype, most_tokens, op.hidden()),
        limits_(device.measure_limits()) {
    input_.randomize(0);
  }

  [[nodiscard]] const MeasuredLimits& limits() const { return limits_; }
  [[nodiscard]] int64_t weight_sets() const { return weights_.size(); }

  Calls prepare(int64_t tokens, const MoeOptions& options) {
    const int64_t count = rounds(tokens) * weights_.size();
    Calls calls{tokens, count, DeviceMatrix(device_, DType::kFloat32, count * tokens, op_.experts())};
    std::vector<RoutingRotation> rotations;
    for (int64_t set = 0; set < weights_.size(); ++set) {
      rotations.emplace_back(op_, random_bits(tokens, set), options.skew, options.balanced);
    }
    for (int64_t call = 0; call < count; ++call) {
      const auto routing = rotations[set_of(call)].next(tokens);
      calls.router_logits.upload(routing.logits, call * tokens);
      calls.experts_touched += static_cast<double>(routing.experts_touched);
    }
    calls.experts_touched /= static_cast<double>(count);

    std::vector<int64_t> rows = sample_rows(tokens);
    const std::vector<float> input = input_.download(rows);
    for (int64_t& row : rows) row += (count - 1) * tokens;
    calls.expected = checker_.expected(input, calls.router_logits.download(rows));
    return calls;
  }

  void measure(const Operation<MoeOp>& operation, const Calls& calls, MoeTiming& timing) {
    const int64_t tokens = calls.tokens;
    const DeviceMatrix output(device_, input_.view().dtype, tokens, op_.hidden());
    const Workspace workspace(device_, operation.plan());
    const CallTime time = time_calls(device_, calls.count, [&] {
      for (int64_t call = 0; call < calls.count; ++call) {
        const MoeWeightSet& set = weights_[set_of(call)];
        operation.run({input_.view().slice_rows(0, tokens),
                       {calls.router_logits.view().slice_rows(call * tokens, tokens)},
                       set.gate_up,
                       set.down,
                       output.view()},
                      workspace.context());
      }
    });

    timing.microseconds = time.microseconds;
    timing.spread = time.spread;
    timing.experts_touched = calls.experts_touched;
    timing.floor_microseconds =
        floor_microseconds(tokens, calls.experts_touched, timing.quantizes_activations);
    const std::vector<float> actual = output.download(sample_rows(tokens));
    timing.exact_relative_error = relative_error(actual, calls.expected.exact);
    timing.relative_error = timing.quantizes_activations ? relative_error(actual, calls.expected.quantized)
                                                         : timing.exact_relative_error;
  }

 private:
  // Counts down, so that the last call uses the set that the checker holds.
  [[nodiscard]] int64_t set_of(int64_t call) const { return weights_.size() - 1 - call % weights_.size(); }

  [[nodiscard]] double floor_microseconds(int64_t tokens, double experts, bool quantized) const {
    const double bytes = experts * static_cast<double>(op_.bytes_per_expert());
    const double flops_per_second = limits_.flops_per_second * (quantized ? quantized_speedup(op_) : 1);
    return 1e6 * std::max(bytes / limits_.bytes_per_second, op_.flops(tokens) / flops_per_second);
  }

  // Calls on each set. They go a whole number of times round its experts, so that a replay starts on the
  // experts that the replay before it left unused for longest.
  [[nodiscard]] int64_t rounds(int64_t tokens) const {
    const double touched = op_.expected_experts(tokens);
    const auto sets = static_cast<double>(weights_.size());
    const double calls =
        std::max(static_cast<double>(method_.least_calls),
                 kLeastGraphMicroseconds /
                     floor_microseconds(tokens, touched, op_.activations() != Activations::kAsGiven));
    const double rounds_per_lap = static_cast<double>(op_.experts()) / touched;
    const double laps = std::ceil(calls / sets / rounds_per_lap);
    constexpr double kRounding = 1e-6;
    return static_cast<int64_t>(std::min(laps * rounds_per_lap + kRounding, kMostCalls / sets));
  }

  Device& device_;
  MoeOp op_;
  Method method_;
  GeneratedMoeWeights weights_;
  MoeChecker checker_;
  DeviceMatrix input_;
  MeasuredLimits limits_;
};

}  // namespace

MoeResult benchmark_moe(const MoeOptions& options, const Progress& progress) {
  require(options.skew >= 0 && options.skew <= 2, "skew must be from 0 to 2, not ", options.skew);
  require(options.skew == 0 || !options.balanced, "routing cannot be both skewed and balanced");
  const WeightFormat format = make_moe_op(options.shape).gate_up.format;
  const std::unique_ptr<Device> device = open_device(options.device);
  const MoeOp op =
      make_moe_op(options.shape, quantized_activations(options.activations, format, device->description()));
  const DType dtype = parse_dtype(options.activations, op, device->description());
  std::vector<std::vector<Cell>> table = plan_table(op, device->description(), options);
  const int64_t total = std::ssize(table) * std::ssize(table.front());
  if (progress) progress(0, total);

  MoeBench bench(*device, op, options.shape.bias, dtype, std::ranges::max(options.tokens));
  MoeResult result{device->description(), bench.limits(), bench.weight_sets(),
                   bench.weight_sets() * layer_bytes(op)};
  result.activations =
      op.activations() != Activations::kAsGiven ? std::string_view(options.activations) : name_of(dtype);
  for (std::vector<Cell>& row : table) {
    const Calls calls = bench.prepare(row.front().timing.tokens, options);
    for (Cell& cell : row) {
      if (cell.operation) bench.measure(*cell.operation, calls, cell.timing);
      result.timings.push_back(std::move(cell.timing));
      if (progress) progress(std::ssize(result.timings), total);
    }
  }
  return result;
}

}  // namespace nybble::bench
