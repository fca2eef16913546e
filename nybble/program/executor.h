#pragma once

#include <map>
#include <memory>

#include "nybble/layers/operation.h"
#include "nybble/program/activation_choice.h"
#include "nybble/program/buffers.h"
#include "nybble/program/expert_cache.h"
#include "nybble/program/program_plan.h"
#include "nybble/program/state_memory.h"

namespace nybble {

class Communicator;

// Called as slow work advances. An exception that it throws stops the work.
using Progress = std::function<void(int64_t done, int64_t total)>;

// Called before each launch, with its operation and its arguments: a `const Op*` and a `const
// Op::Arguments*`.
using LaunchObserver = std::function<void(const std::any& op, const std::any& arguments)>;

struct ExecutorOptions {
  PlanOptions plan;            // max_tokens is the most in one step
  int64_t max_logit_rows = 1;  // the most that one run of the head takes
  int64_t draft_tokens = 0;    // the longest draft
  ActivationRequest activations = ActivationRequest::kAuto;
  bool fuse = true;
  KvFormat kv_format = KvFormat::kBFloat16;
  int64_t max_context = 1;  // every position is below it
  ExpertOffload offload = {};
};

// For measurements.
struct Probe {
  std::string_view only_role = {};  // the nodes of other roles are left out
  LaunchObserver observer = {};
};

// The parts of a program, in the order that a step runs them.
enum class Section : uint8_t {
  kBody,
  kHead,
  kIntake,
  kDrafterBody,
  kDrafterState,  // in its place, only as much of it as keeps the drafter's state up to date
  kDrafterHead,
  kCarry,  // from the rows of `next_state` that had logits to the first rows of `state`, for another pass
};

// Runs a program. Constructing it only fuses and plans, which needs no device. Once it is loaded, it queues
// launches and nothing else, and all that varies between steps of one shape is read from device memory, so a
// graph can capture them.
class Executor {
 public:
  Executor(Program program, const DeviceDescription& device, const ExecutorOptions& options);

  [[nodiscard]] const ProgramPlan& plan() const { return plan_; }
  [[nodiscard]] const DeviceDescription& device() const { return device_; }
  [[nodiscard]] int64_t vocabulary() const { return program_.logits.columns; }
  [[nodiscard]] int64_t max_logit_rows() const { return options_.max_logit_rows; }

  // Allocates everything, then packs the weights. `progress` counts their bytes as the model stores them, and
  // `release` is told of each matrix that is done with. `device` must outlive the executor. One rank's share
  // of a model needs a `communicator`.
  void load(Device& device, Communicator* communicator, const StateCapacity& capacity,
            const PackObserver& release = {}, const Progress& progress = {});
  [[nodiscard]] const StateMemory& state() const { return memory().state; }
  [[nodiscard]] ExpertTraffic expert_traffic() const { return expert_cache_->traffic(); }

  // Every layer, which also writes the step's state.
  void run_body(const StepInput& step, const Probe& probe = {}) const { run(Section::kBody, step, probe); }
  // Fills logits(count) from `count` rows of the step that run_body() last took. `rows` is device memory;
  // null means every row.
  void run_head(StepInput step, const int32_t* rows, int64_t count, const Probe& probe = {}) const;
  // Float32 [count, vocabulary], in device memory.
  [[nodiscard]] MatrixView logits(int64_t count) const;
  // Every rank then has the leader's draws, as it has its drafts.
  void sample(const SampleOp::Arguments& arguments) const;

  [[nodiscard]] bool has_drafter() const { return program_.drafter.has_value(); }
  void run(Section section, const StepInput& step, const Probe& probe = {}) const;
  // These three need a drafter. Its logits may be fewer than the model's, but its draws are the model's ids.
  void accept(const AcceptOp::Arguments& arguments) const;
  [[nodiscard]] MatrixView draft_logits(int64_t count) const;
  void sample_drafts(int64_t count, const SamplingRow* rows, int32_t* token_ids) const;

  // What the chosen kernels are expected to take, with the sampler after a head. Only the counts in `step`
  // matter, and the program need not be loaded.
  [[nodiscard]] double microseconds(Section section, const StepInput& step) const;
  // How many nodes of `role` in the body and the head have work in such a step.
  [[nodiscard]] int64_t calls(std::string_view role, const StepInput& step) const;

 private:
  struct Memory {
    Arena weights;
    Arena activations;
    StateMemory state;
    Communicator* communicator = nullptr;
    std::byte* values = nullptr;
    LaunchContext context = {};
    std::byte* aside_workspace = nullptr;    // for experts that are fetched ahead
    std::vector<PackedWeight> packed = {};   // by WeightId
    std::vector<const float*> vectors = {};  // by VectorId
    const int32_t* draft_ids = nullptr;
  };
  class StepFrame;
  class SizingFrame;
  class NodePlanner;

  struct PlannedNode {
    std::string_view role;
    StepFilter filter;
    Uses uses;
    const void* operation;  // the same for nodes that are alike
    std::function<void(StepFrame&, const LaunchObserver&)> launch;
    std::function<int64_t(Frame&)> tokens;
    std::function<double(int64_t tokens, const DeviceDescription&)> microseconds;
  };

  [[nodiscard]] const Memory& memory() const;
  [[nodiscard]] const DrafterProgram& drafter() const;
  void share_draws(int32_t* token_ids, int64_t count) const;
  void plan_drafter(NodePlanner& planner);
  void for_each_node(Section section, const StepInput& step,
                     const std::function<void(const PlannedNode&)>& visit) const;
  void run_in_waves(const PlannedNode& node, const StepInput& step, const Probe& probe) const;

  Program program_;
  ExecutorOptions options_;
  DeviceDescription device_;
  Buffers buffers_;
  std::unique_ptr<ExpertCache> expert_cache_;  // nodes point to it, and an executor may move
  ProgramPlan plan_;
  std::vector<StateKind> state_kinds_;
  std::vector<Activations> activations_;  // that each weight is packed for
  std::map<Section, std::vector<PlannedNode>> sections_;
  std::shared_ptr<const Operation<SampleOp>> sampler_;
  std::shared_ptr<const Operation<SampleOp>> draft_sampler_;
  std::shared_ptr<const Operation<AcceptOp>> acceptor_;
  std::optional<Memory> memory_;
};

}  // namespace nybble
