#pragma once

#include <memory>

#include "nybble/layers/operation.h"
#include "nybble/program/activation_choice.h"
#include "nybble/program/buffers.h"
#include "nybble/program/program_plan.h"
#include "nybble/program/state_memory.h"

namespace nybble {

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
};

// For measurements.
struct Probe {
  std::string_view only_role = {};  // the nodes of other roles are left out
  LaunchObserver observer = {};
};

// Runs a program. Constructing it only fuses and plans, which needs no device. Once it is loaded, it queues
// launches and nothing else, and all that varies between steps of one shape is read from device memory, so a
// graph can capture them.
class Executor {
 public:
  Executor(Program program, const DeviceDescription& device, const ExecutorOptions& options);

  [[nodiscard]] const ProgramPlan& plan() const { return plan_; }
  [[nodiscard]] int64_t vocabulary() const { return program_.logits.columns; }
  [[nodiscard]] int64_t max_logit_rows() const { return options_.max_logit_rows; }

  // Allocates everything, then packs the weights. `progress` counts their bytes as the model stores them, and
  // `release` is told of each matrix that is done with. `device` must outlive the executor.
  void load(Device& device, const StateCapacity& capacity, const PackObserver& release = {},
            const Progress& progress = {});
  [[nodiscard]] const StateMemory& state() const { return memory().state; }

  // Every layer, which also writes the step's state.
  void run_body(const StepInput& step, const Probe& probe = {}) const { run(body_, step, probe); }
  // Fills logits(count) from `count` rows of the step that run_body() last took. `rows` is device memory;
  // null means every row.
  void run_head(StepInput step, const int32_t* rows, int64_t count, const Probe& probe = {}) const;
  // Float32 [count, vocabulary], in device memory.
  [[nodiscard]] MatrixView logits(int64_t count) const;
  void sample(const SampleOp::Arguments& arguments) const;

 private:
  struct Memory {
    Arena weights;
    Arena activations;
    StateMemory state;
    std::byte* values = nullptr;
    LaunchContext context = {};
    std::vector<PackedWeight> packed = {};   // by WeightId
    std::vector<const float*> vectors = {};  // by VectorId
  };
  class StepFrame;
  class NodePlanner;

  struct PlannedNode {
    std::string_view role;
    StepFilter filter;
    bool uses_slots;
    std::function<void(StepFrame&, const LaunchObserver&)> launch;
  };

  [[nodiscard]] const Memory& memory() const;
  void run(std::span<const PlannedNode> nodes, const StepInput& step, const Probe& probe) const;
  void run_in_waves(const PlannedNode& node, const StepInput& step, const Probe& probe) const;

  Program program_;
  ExecutorOptions options_;
  Buffers buffers_;
  ProgramPlan plan_;
  std::vector<StateKind> state_kinds_;
  std::vector<Activations> activations_;  // that each weight is packed for
  std::vector<PlannedNode> body_;
  std::vector<PlannedNode> head_;
  std::shared_ptr<const Operation<SampleOp>> sampler_;
  std::optional<Memory> memory_;
};

}  // namespace nybble
