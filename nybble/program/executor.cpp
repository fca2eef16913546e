#include "nybble/program/executor.h"

#include <algorithm>
#include <set>
#include <utility>

#include "nybble/layers/with_activations.h"
#include "nybble/parallel/communicator.h"
#include "nybble/parallel/link.h"
#include "nybble/program/fusion.h"
#include "nybble/program/operation_cost.h"
#include "nybble/program/shared_experts.h"
#include "nybble/program/sum_over_ranks.h"

namespace nybble {
namespace {

// Fusion works on the body, so each list of nodes takes its place in turn.
Program fused_if(bool fuses, Program program) {
  if (!fuses) return program;
  const auto fuse_body = [&] {
    fuse(program);
    fold_shared_experts(program);
  };
  fuse_body();
  if (!program.drafter) return program;
  for (std::vector<Node>* nodes : {&program.drafter->intake, &program.drafter->pass.body}) {
    std::swap(program.body, *nodes);
    fuse_body();
    std::swap(program.body, *nodes);
  }
  return program;
}

Node carry_node(const Program& program, const DrafterProgram& drafter) {
  const auto arguments = [from = drafter.next_state, to = drafter.state,
                          selects = program.matrices[drafter.next_state.matrix].height == Height::kTokens](
                             const GatherOp&, Frame& frame) {
    const StepInput& step = frame.step();
    return GatherOp::Arguments{frame.read(from), selects ? step.logit_rows : nullptr,
                               frame.write(to).slice_rows(0, step.logit_count)};
  };
  return {"carry", Call<GatherOp>{[width = drafter.state.columns](const Target&) { return GatherOp{width}; },
                                  arguments}};
}

Calibration calibration_of(const Program& program, const Node& node) {
  Calibration calibration{.intended = true};
  for (const WeightId weight : node.uses.weights) {
    const WeightStack& stack = program[weight].stack;
    calibration.intended &= stack.calibrated;
    if (calibration.lacking_tensor.empty()) calibration.lacking_tensor = stack.without_input_scale();
  }
  return calibration;
}

// Nodes are planned on the cache, so it must learn their weights' layouts before that.
std::unique_ptr<ExpertCache> plan_expert_cache(const Program& program, const DeviceDescription& device,
                                               const ExecutorOptions& options) {
  ActivationChooser chooser(options.activations);
  return std::make_unique<ExpertCache>(
      program, device.backend, options.offload, [&](const Node& node, const MoeOp& op) {
        return chooser.choose(op, calibration_of(program, node), device, options.plan).activations;
      });
}

OperationPlan past_one_token(OperationPlan plan) {
  std::erase_if(plan.ranges, [](const TokenRangePlan& range) { return range.last_tokens == 1; });
  plan.ranges.front().first_tokens = 2;
  return plan;
}

int64_t source_bytes(const WeightMatrix& matrix) {
  return stored_bytes(matrix.format, matrix.rows * matrix.columns);
}

template <class Op>
void queue_launch(const Operation<Op>& operation, const typename Op::Arguments& arguments, Device& device,
                  const LaunchContext& context) {
  device.queue_launch([&operation, arguments, context] { operation.run(arguments, context); });
}

// Only the copy goes aside, so that it starts before the layer's own kernels have filled the device.
void queue_ahead(const Operation<FetchExpertsOp>& fetch, FetchExpertsOp::Arguments arguments, Device& device,
                 std::byte* workspace) {
  const LaunchContext context{&device.description(), device.stream(), workspace,
                              FetchExpertsOp::kMostWorkspaceBytes};
  arguments.ahead = true;
  arguments.phase = FetchExpertsOp::Phase::kPlace;
  queue_launch(fetch, arguments, device, context);
  arguments.phase = FetchExpertsOp::Phase::kCopy;
  device.queue_aside([&fetch, arguments, context](void* stream) {
    fetch.run(arguments, {context.device, stream, context.workspace, context.workspace_bytes});
  });
}

void queue_sum(const MatrixView& values, Slice written, Device& device, Communicator& communicator) {
  device.queue_launch([values, written, &communicator] {
    for (const Slice others :
         {Slice{0, written.first}, Slice{written.end(), values.columns - written.end()}}) {
      if (others.count > 0) communicator.clear(values.slice_columns(others.first, others.count));
    }
    communicator.sum(values);
  });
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

  // What it plans from now on is the drafter's, which a decoded token does not read.
  void turn_to_drafter() { plans_drafter_ = true; }

  // One that is not a node.
  template <class Op>
  std::shared_ptr<const Operation<Op>> plan(std::string_view role, const Op& op) {
    auto planned = operation(op, {executor_->options_.max_logit_rows, executor_->options_.plan.kernels});
    executor_->plan_.add(role_in_plan(role), planned->plan());
    return planned;
  }

  std::vector<PlannedNode> plan(std::span<const Node> nodes, int64_t most_tokens) {
    const PlanOptions options{most_tokens, executor_->options_.plan.kernels};
    std::vector<PlannedNode> planned;
    for (const Node& node : nodes) {
      if (node.filter.has_drafts == true && target_.draft_tokens == 0) continue;
      if (node.filter.one_token == false && most_tokens == 1) continue;
      const size_t before = planned.size();
      ProgramKernelLists<>::for_each_type([&]<class Op>(std::type_identity<Op>) {
        if (const Call<Op>* call = node.as<Op>()) plan(node, *call, options, planned);
      });
      if (const Call<SumOverRanksOp>* sum = node.as<SumOverRanksOp>())
        planned.push_back(plan_sum(node, *sum));
      require(planned.size() > before, "the operation of the role ", node.role,
              " is not one of ProgramKernelLists");
    }
    return planned;
  }

 private:
  [[nodiscard]] std::string role_in_plan(std::string_view role) const {
    return concat(plans_drafter_ ? kDrafterRole : "", role);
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

  template <class Op>
  void plan(const Node& node, const Call<Op>& call, const PlanOptions& options,
            std::vector<PlannedNode>& nodes) {
    Op op = call.op(target_);
    ActivationChoice choice;
    if constexpr (requires { with_activations(op, choice.activations); }) {
      choice = chooser_.choose(op, calibration_of(executor_->program_, node), *device_, options);
      op = with_activations(op, choice.activations);
      for (const WeightId weight : node.uses.weights) {
        static_cast<void>(
            executor_->program_[weight].stack.shape(choice.activations));  // checks input scales
        executor_->activations_[static_cast<size_t>(weight)] = choice.activations;
      }
    }
    if constexpr (std::is_same_v<Op, MoeOp>) {
      if (executor_->expert_cache_->holds(node.uses.weights.front()))
        return plan_offloaded(node, op, choice.why_unquantized, options, nodes);
    }
    const auto planned =
        operation(op, {node.filter.one_token == true ? 1 : options.max_tokens, options.kernels});
    nodes.push_back(planned_node(node.role, node, planned, planned, call.arguments, choice.why_unquantized));
  }

  // Its experts are fetched, and it then runs on the cache as it would have on its own weights.
  void plan_offloaded(const Node& node, const MoeOp& op, std::string_view why_unquantized,
                      const PlanOptions& options, std::vector<PlannedNode>& nodes) {
    const WeightId weight = node.uses.weights.front();
    const ExpertCache* cache = executor_->expert_cache_.get();
    const auto& of_layer = node.as<MoeOp>()->arguments;
    const auto fetch = operation(cache->op(weight, op), options);
    const auto fetch_arguments = [=](const FetchExpertsOp&, Frame& frame) {
      return cache->arguments(weight, of_layer(op, frame).router);
    };
    PlannedNode& fetching =
        nodes.emplace_back(planned_node("expert_fetch", node, fetch, fetch, fetch_arguments));
    const std::optional<WeightId> next = cache->next_after(weight);
    const auto next_fetch = next ? operation(cache->op(*next, op), options) : nullptr;
    // One node forks and joins, so that a probe cannot leave out either.
    fetching.launch = [=, own = fetching.launch](StepFrame& frame, const LaunchObserver& observer) {
      const Memory& memory = frame.memory();
      memory.weights.device().rejoin();
      own(frame, observer);
      if (!next || !next_fetch->op().streams(frame.step().tokens)) return;
      queue_ahead(*next_fetch, cache->arguments(*next, of_layer(op, frame).router), memory.weights.device(),
                  memory.aside_workspace);
    };

    const auto resident = operation(op, options);
    const auto cached = std::make_shared<const Operation<MoeOp>>(fetch->op().cached_layer(), *resident,
                                                                 *device_, "offloaded");
    const auto arguments = [=](const MoeOp&, Frame& frame) {
      MoeOp::Arguments all = of_layer(op, frame);
      all.router.expert_map = cache->arguments(weight, all.router).expert_map;
      return all;
    };
    nodes.push_back(planned_node(node.role, node, cached, resident, arguments, why_unquantized));
  }

  // It launches `planned`, and costs what `like` does.
  template <class Op, class MakeArguments>
  PlannedNode planned_node(std::string_view role, const Node& node,
                           const std::shared_ptr<const Operation<Op>>& planned,
                           const std::shared_ptr<const Operation<Op>>& like,
                           const MakeArguments& make_arguments, std::string_view why_unquantized = {}) {
    const bool skips_one_token = node.filter.one_token == false;
    executor_->plan_.add(role_in_plan(role),
                         skips_one_token ? past_one_token(planned->plan()) : planned->plan(), why_unquantized,
                         plans_drafter_ || skips_one_token ? 0 : bytes_per_decoded_token(like->op()));
    const auto launch = [planned, make_arguments](StepFrame& frame, const LaunchObserver& observer) {
      const typename Op::Arguments arguments = make_arguments(planned->op(), frame);
      if (observer) observer(&planned->op(), &arguments);
      queue_launch(*planned, arguments, frame.memory().weights.device(), frame.memory().context);
    };
    const auto tokens = [planned, make_arguments](Frame& frame) -> int64_t {
      return make_arguments(planned->op(), frame).tokens();
    };
    const auto microseconds = [like](int64_t count, const DeviceDescription& device) {
      return microseconds_of(*like, count, device);
    };
    return {role, node.filter, node.uses, like.get(), launch, tokens, microseconds};
  }

  [[nodiscard]] PlannedNode plan_sum(const Node& node, const Call<SumOverRanksOp>& call) const {
    const auto op = std::make_shared<const SumOverRanksOp>(call.op(target_));
    const auto launch = [op, arguments = call.arguments](StepFrame& frame,
                                                         const LaunchObserver& /*observer*/) {
      const Memory& memory = frame.memory();
      queue_sum(arguments(*op, frame).values, op->written, memory.weights.device(), *memory.communicator);
    };
    const auto tokens = [op, arguments = call.arguments](Frame& frame) {
      return arguments(*op, frame).tokens();
    };
    const auto microseconds = [op](int64_t count, const DeviceDescription& device) {
      return Link::between(device, op->ranks).sum_microseconds(count * op->row_bytes);
    };
    return {node.role, node.filter, node.uses, op.get(), launch, tokens, microseconds};
  }

  Executor* executor_;
  const DeviceDescription* device_;
  Target target_;
  ActivationChooser chooser_;
  bool plans_drafter_ = false;
  std::vector<std::pair<int64_t, std::any>> operations_;  // with the most tokens that each is planned for
};

Executor::Executor(Program program, const DeviceDescription& device, const ExecutorOptions& options)
    : program_(fused_if(options.fuse, std::move(program))),
      options_(options),
      device_(device),
      buffers_(program_, {device.activation_dtype(), options.plan.max_tokens, options.max_logit_rows}),
      expert_cache_(plan_expert_cache(program_, device, options)),
      plan_{.kv_format = options.kv_format,
            .step_tokens = options.plan.max_tokens,
            .offload = expert_cache_->plan()},
      activations_(program_.weights.size(), Activations::kAsGiven) {
  const Target target{program_.weights, device.activation_dtype(), options.kv_format, options.draft_tokens,
                      options.max_context};
  for (const auto& kind : program_.states) state_kinds_.push_back(kind(target));
  plan_.state = StateLayout(state_kinds_, has_drafter() ? 1 : 0);

  NodePlanner planner(*this, device, target);
  sections_[Section::kBody] = planner.plan(program_.body, options.plan.max_tokens);
  sections_[Section::kHead] = planner.plan(program_.head, options.max_logit_rows);
  sampler_ = planner.plan("sample", SampleOp{vocabulary()});
  // A request for quantised activations is about the model, and a drafter's formats are not the user's.
  const ActivationChooser for_model = planner.chooser();
  if (has_drafter()) plan_drafter(planner);
  plan_.require_choices_used(options.plan);
  for_model.require_request_met();
  plan_.activation_warning = for_model.warning();

  plan_.weight_bytes += expert_cache_->device_bytes();
  for (const WeightId weight : program_.used_weights()) {
    if (!expert_cache_->holds(weight))
      plan_.weight_bytes +=
          program_[weight].stack.arena_bytes(device.backend, activations_[static_cast<size_t>(weight)]);
  }
  for (const std::vector<float>& values : program_.vectors)
    plan_.weight_bytes += Arena::stored_footprint<float>(values);
  plan_.activation_bytes = buffers_.bytes() + Arena::footprint(plan_.workspace_bytes());
  if (plan_.offload.layers > 0) plan_.activation_bytes += FetchExpertsOp::kMostWorkspaceBytes;
}

void Executor::plan_drafter(NodePlanner& planner) {
  const DrafterProgram& program = drafter();
  planner.turn_to_drafter();
  acceptor_ = planner.plan("accept", AcceptOp{});
  sections_[Section::kIntake] = planner.plan(program.intake, options_.plan.max_tokens);
  sections_[Section::kDrafterBody] = planner.plan(program.pass.body, options_.plan.max_tokens);
  sections_[Section::kDrafterHead] = planner.plan(program.pass.head, options_.max_logit_rows);
  draft_sampler_ = planner.plan("sample", SampleOp{program.pass.logits.columns});
  sections_[Section::kCarry] =
      planner.plan(std::vector{carry_node(program_, program)}, options_.max_logit_rows);
  plan_.weight_bytes += Arena::stored_footprint<int32_t>(program.token_ids);
}

void Executor::load(Device& device, Communicator* communicator, const StateCapacity& capacity,
                    const PackObserver& release, const Progress& progress) {
  require(!memory_, "a program can be loaded only once");
  Memory& memory =
      memory_.emplace(Memory{Arena(device, plan_.weight_bytes - expert_cache_->device_bytes(), "the weights"),
                             Arena(device, plan_.activation_bytes, "activations"),
                             StateMemory(device, state_kinds_, capacity), communicator});
  memory.values = memory.activations.take(buffers_.bytes());
  memory.context = {&device.description(), device.stream(), memory.activations.take(plan_.workspace_bytes()),
                    plan_.workspace_bytes()};
  if (plan_.offload.layers > 0)
    memory.aside_workspace = memory.activations.take(FetchExpertsOp::kMostWorkspaceBytes);
  for (const std::vector<float>& values : std::exchange(program_.vectors, {}))
    memory.vectors.push_back(memory.weights.store<float>(values));
  if (has_drafter()) memory.draft_ids = memory.weights.store<int32_t>(drafter().token_ids);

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
  const auto pack = [&](WeightId weight, Arena& arena) {
    return program_[weight].stack.pack(arena, note_packed, activations_[static_cast<size_t>(weight)]);
  };
  const std::map<WeightId, PackedWeight> cached = expert_cache_->load(device, pack);
  for (const WeightId weight : weights) {
    memory.packed[static_cast<size_t>(weight)] =
        cached.contains(weight) ? cached.at(weight) : pack(weight, memory.weights);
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
  run(Section::kHead, step, probe);
}

MatrixView Executor::logits(int64_t count) const {
  return buffers_.view(program_.logits, memory().values, {.logit_count = count});
}

void Executor::sample(const SampleOp::Arguments& arguments) const {
  queue_launch(*sampler_, arguments, memory().weights.device(), memory().context);
  share_draws(arguments.token_ids, arguments.logits.rows);
}

void Executor::share_draws(int32_t* token_ids, int64_t count) const {
  Communicator* communicator = memory().communicator;
  if (communicator == nullptr) return;
  memory().weights.device().queue_launch(
      [=] { communicator->broadcast(std::as_writable_bytes(std::span(token_ids, count))); });
}

void Executor::accept(const AcceptOp::Arguments& arguments) const {
  queue_launch(*acceptor_, arguments, memory().weights.device(), memory().context);
}

MatrixView Executor::draft_logits(int64_t count) const {
  return buffers_.view(drafter().pass.logits, memory().values, {.logit_count = count});
}

void Executor::sample_drafts(int64_t count, const SamplingRow* rows, int32_t* token_ids) const {
  queue_launch(
      *draft_sampler_,
      {.logits = draft_logits(count), .rows = rows, .token_ids = token_ids, .ids = memory().draft_ids},
      memory().weights.device(), memory().context);
  share_draws(token_ids, count);
}

const Executor::Memory& Executor::memory() const {
  if (!memory_) fail("the program is not loaded");
  return *memory_;
}

const DrafterProgram& Executor::drafter() const {
  if (!program_.drafter) fail("the program has no drafter");
  return *program_.drafter;
}

void Executor::for_each_node(Section section, const StepInput& step,
                             const std::function<void(const PlannedNode&)>& visit) const {
  const bool stops_early = section == Section::kDrafterState;
  const std::vector<PlannedNode>& nodes = sections_.at(stops_early ? Section::kDrafterBody : section);
  std::set<StateId> unwritten;
  StepInput filtered = step;
  if (stops_early) {
    filtered.batch.short_runs = 0;  // as for a prompt, whose rows are written without any attention
    for (const PlannedNode& node : nodes) unwritten.insert(node.uses.rows.begin(), node.uses.rows.end());
  }
  for (const PlannedNode& node : nodes) {
    if (stops_early && unwritten.empty()) return;
    if (!node.filter.admits(filtered)) continue;
    visit(node);
    for (const StateId rows : node.uses.rows) unwritten.erase(rows);
  }
}

void Executor::run(Section section, const StepInput& step, const Probe& probe) const {
  require(step.tokens <= options_.plan.max_tokens, "the program was planned for at most ",
          options_.plan.max_tokens, " tokens a step, not ", step.tokens);
  StepFrame frame(*this, step);
  for_each_node(section, step, [&](const PlannedNode& node) {
    if (!probe.only_role.empty() && node.role != probe.only_role) return;
    if (node.uses.slots && !step.waves.empty()) {
      run_in_waves(node, step, probe);
    } else {
      node.launch(frame, probe.observer);
    }
  });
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
