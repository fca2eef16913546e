#include "nybble/program/executor.h"

#include <algorithm>
#include <utility>

#include "nybble/layers/with_activations.h"
#include "nybble/program/fusion.h"
#include "nybble/program/shared_experts.h"

namespace nybble {
namespace {

Program fused_if(bool fuses, Program program) {
  if (!fuses) return program;
  fuse(program);
  fold_shared_experts(program);
  return program;
}

int64_t source_bytes(const WeightMatrix& matrix) {
  return stored_bytes(matrix.format, matrix.rows * matrix.columns);
}

// Of experts, only those that one token picks. A table that is only looked up in counts for nothing.
template <class Op>
int64_t bytes_per_decoded_token(const Op& op) {
  if constexpr (requires { op.bytes_per_decoded_token(); }) return op.bytes_per_decoded_token();
  return 0;
}

template <class Op>
void queue_launch(const Operation<Op>& operation, const typename Op::Arguments& arguments, Device& device,
                  const LaunchContext& context) {
  device.queue_launch([&operation, arguments, context] { operation.run(arguments, context); });
}

}  // namespace

class Executor::StepFrame final : public Frame {
 public:
  // `step` may be the part of a larger one from `first_token` on.
  StepFrame(const Executor& executor, const StepInput& step, int64_t first_token = 0)
      : executor_(&executor), memory_(&executor.memory()), step_(&step), first_token_(first_token) {}

  [[nodiscard]] const Memory& memory() const { return *memory_; }

  [[nodiscard]] const StepInput& step() const override { return *step_; }
  MatrixView read(Value value) override {
    const MatrixView view = executor_->buffers_.view(value, memory_->values, *step_);
    return view.slice_rows(first_token_, view.rows);
  }
  MatrixView write(Value value) override { return read(value); }
  PackedWeight weight(WeightId weight) override {
    return memory_->packed[static_cast<size_t>(executor_->program_.owner_of(weight))];
  }
  [[nodiscard]] const float* vector(std::optional<VectorId> vector) const override {
    return vector ? memory_->vectors[static_cast<size_t>(*vector)] : nullptr;
  }
  [[nodiscard]] std::byte* pages(StateId rows) const override { return memory_->state.pages(rows); }
  [[nodiscard]] RaggedBatch batch(StateId rows) const override {
    RaggedBatch batch = step_->batch;
    batch.page_table += memory_->state.table_of(rows) * step_->table_stride;
    return batch;
  }
  SlotView slots(StateId slot) override { return memory_->state.slots(slot, step_->slots); }

 private:
  const Executor* executor_;
  const Memory* memory_;
  const StepInput* step_;
  int64_t first_token_;
};

// Knows operations only through the catalogue's list of them.
class Executor::NodePlanner {
 public:
  NodePlanner(Executor& executor, const DeviceDescription& device, const Target& target)
      : executor_(&executor), device_(&device), target_(target), chooser_(executor.options_.activations) {}

  [[nodiscard]] const ActivationChooser& chooser() const { return chooser_; }

  std::vector<PlannedNode> plan(std::span<const Node> nodes, int64_t most_tokens) {
    std::vector<PlannedNode> planned;
    for (const Node& node : nodes) {
      if (node.filter.has_drafts == true && target_.draft_tokens == 0) continue;
      const PlanOptions options{std::min(most_tokens, node.filter.most_tokens),
                                executor_->options_.plan.kernels};
      const size_t before = planned.size();
      ProgramKernelLists<>::for_each_type([&]<class Op>(std::type_identity<Op>) {
        if (const Call<Op>* call = node.as<Op>()) planned.push_back(plan(node, *call, options));
      });
      require(planned.size() > before, "the operation of the role ", node.role,
              " is not one of ProgramKernelLists");
    }
    return planned;
  }

  // Nodes that are alike share one.
  template <class Op>
  std::shared_ptr<const Operation<Op>> operation(const Op& op, const PlanOptions& options) {
    using Shared = std::shared_ptr<const Operation<Op>>;
    for (const auto& [tokens, known] : operations_) {
      const auto* same_kind = std::any_cast<Shared>(&known);
      if (same_kind != nullptr && tokens == options.max_tokens && (*same_kind)->op() == op) return *same_kind;
    }
    if constexpr (requires { op.validate_settings(); }) op.validate_settings();
    Shared made = std::make_shared<const Operation<Op>>(op, *device_, options);
    operations_.emplace_back(options.max_tokens, made);
    return made;
  }

 private:
  template <class Op>
  PlannedNode plan(const Node& node, const Call<Op>& call, const PlanOptions& options) {
    Op op = call.op(target_);
    ActivationChoice choice;
    if constexpr (requires { with_activations(op, choice.activations); }) {
      choice = chooser_.choose(op, calibration_of(node), *device_, options);
      op = with_activations(op, choice.activations);
      for (const WeightId weight : node.uses.weights) {
        static_cast<void>(
            executor_->program_[weight].stack.shape(choice.activations));  // checks input scales
        executor_->activations_[static_cast<size_t>(weight)] = choice.activations;
      }
    }
    std::shared_ptr<const Operation<Op>> planned = operation(op, options);
    executor_->plan_.add(node.role, planned->plan(), choice.why_unquantized, bytes_per_decoded_token(op));
    const auto launch = [planned, make_arguments = call.arguments](StepFrame& frame,
                                                                   const LaunchObserver& observer) {
      const typename Op::Arguments arguments = make_arguments(planned->op(), frame);
      if (observer) observer(&planned->op(), &arguments);
      queue_launch(*planned, arguments, frame.memory().weights.device(), frame.memory().context);
    };
    return {node.role, node.filter, node.uses.slots, launch};
  }

  [[nodiscard]] Calibration calibration_of(const Node& node) const {
    Calibration calibration{.intended = true};
    for (const WeightId weight : node.uses.weights) {
      const WeightStack& stack = executor_->program_[weight].stack;
      calibration.intended &= stack.calibrated;
      if (calibration.lacking_tensor.empty()) calibration.lacking_tensor = stack.without_input_scale();
    }
    return calibration;
  }

  Executor* executor_;
  const DeviceDescription* device_;
  Target target_;
  ActivationChooser chooser_;
  std::vector<std::pair<int64_t, std::any>> operations_;  // with the most tokens that each is planned for
};

Executor::Executor(Program program, const DeviceDescription& device, const ExecutorOptions& options)
    : program_(fused_if(options.fuse, std::move(program))),
      options_(options),
      buffers_(program_, {device.activation_dtype(), options.plan.max_tokens, options.max_logit_rows}),
      plan_{.kv_format = options.kv_format},
      activations_(program_.weights.size(), Activations::kAsGiven) {
  const Target target{program_.weights, device.activation_dtype(), options.kv_format, options.draft_tokens,
                      options.max_context};
  for (const auto& kind : program_.states) state_kinds_.push_back(kind(target));
  plan_.state = StateLayout(state_kinds_);

  NodePlanner planner(*this, device, target);
  body_ = planner.plan(program_.body, options.plan.max_tokens);
  head_ = planner.plan(program_.head, options.max_logit_rows);
  sampler_ = planner.operation(SampleOp{vocabulary()}, {options.max_logit_rows, options.plan.kernels});
  plan_.add("sample", sampler_->plan());
  plan_.require_choices_used(options.plan);
  planner.chooser().require_request_met();
  plan_.activation_warning = planner.chooser().warning();

  for (const WeightId weight : program_.used_weights())
    plan_.weight_bytes += program_[weight].stack.arena_bytes(device.backend);
  for (const std::vector<float>& values : program_.vectors)
    plan_.weight_bytes += Arena::stored_footprint<float>(values);
  plan_.activation_bytes = buffers_.bytes() + Arena::footprint(plan_.workspace_bytes());
}

void Executor::load(Device& device, const StateCapacity& capacity, const PackObserver& release,
                    const Progress& progress) {
  require(!memory_, "a program can be loaded only once");
  Memory& memory = memory_.emplace(Memory{Arena(device, plan_.weight_bytes, "the weights"),
                                          Arena(device, plan_.activation_bytes, "activations"),
                                          StateMemory(device, state_kinds_, capacity)});
  memory.values = memory.activations.take(buffers_.bytes());
  memory.context = {&device.description(), device.stream(), memory.activations.take(plan_.workspace_bytes()),
                    plan_.workspace_bytes()};
  for (const std::vector<float>& values : std::exchange(program_.vectors, {}))
    memory.vectors.push_back(memory.weights.store<float>(values));

  const std::vector<WeightId> weights = program_.used_weights();
  int64_t total = 0;
  for (const WeightId weight : weights) {
    for (const WeightMatrix& matrix : program_[weight].stack.matrices) total += source_bytes(matrix);
  }
  int64_t done = 0;
  if (progress) progress(done, total);
  const auto note_packed = [&](const WeightMatrix& matrix) {
    if (release) release(matrix);
    done += source_bytes(matrix);
    if (progress) progress(done, total);
  };
  memory.packed.resize(program_.weights.size());
  for (const WeightId weight : weights) {
    const auto index = static_cast<size_t>(weight);
    memory.packed[index] = program_[weight].stack.pack(memory.weights, note_packed, activations_[index]);
  }
  device.synchronize();
  for (Weight& weight : program_.weights)
    weight.stack = {.format = weight.stack.format};  // it points into files
}

void Executor::run_head(StepInput step, const int32_t* rows, int64_t count, const Probe& probe) const {
  require(count <= max_logit_rows(), "the head was planned for at most ", max_logit_rows(), " rows, not ",
          count);
  step.logit_rows = rows;
  step.logit_count = count;
  run(head_, step, probe);
}

MatrixView Executor::logits(int64_t count) const {
  return buffers_.view(program_.logits, memory().values, {.logit_count = count});
}

void Executor::sample(const SampleOp::Arguments& arguments) const {
  queue_launch(*sampler_, arguments, memory().weights.device(), memory().context);
}

const Executor::Memory& Executor::memory() const {
  if (!memory_) fail("the program is not loaded");
  return *memory_;
}

void Executor::run(std::span<const PlannedNode> nodes, const StepInput& step, const Probe& probe) const {
  require(step.tokens <= options_.plan.max_tokens, "the program was planned for at most ",
          options_.plan.max_tokens, " tokens a step, not ", step.tokens);
  StepFrame frame(*this, step);
  for (const PlannedNode& node : nodes) {
    if (!node.filter.admits(step) || (!probe.only_role.empty() && node.role != probe.only_role)) continue;
    if (node.uses_slots && !step.waves.empty()) {
      run_in_waves(node, step, probe);
    } else {
      node.launch(frame, probe.observer);
    }
  }
}

void Executor::run_in_waves(const PlannedNode& node, const StepInput& step, const Probe& probe) const {
  for (const SlotWave& wave : step.waves) {
    const StepInput part{.tokens = wave.tokens,
                         .batch = wave.batch,
                         .table_stride = step.table_stride,
                         .slots = wave.slots,
                         .has_drafts = step.has_drafts};
    StepFrame frame(*this, part, wave.first_token);
    node.launch(frame, probe.observer);
  }
}

}  // namespace nybble
