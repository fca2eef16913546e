#pragma once

#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/formats/kv_format.h"
#include "nybble/plan/planner.h"
#include "nybble/state/layout.h"

namespace nybble {

// What the roles of a drafter's nodes start with in a plan.
constexpr std::string_view kDrafterRole = "drafter_";

// One distinct operation of a model. Layers that are alike share an entry.
struct RolePlan {
  std::string role;   // its place in the model: "qkv", "router", "head" ...
  int64_t calls = 0;  // in one step, or in one pass of a drafter
  OperationPlan plan;
  int64_t bytes_per_decoded_token = 0;  // its share of ProgramPlan's

  [[nodiscard]] bool is_drafters() const { return role.starts_with(kDrafterRole); }
};

// How many MoE layers keep their experts in host memory, and how many of those experts the device caches.
struct ExpertOffload {
  int64_t layers = 0;
  int64_t cached_experts = 0;
};

// All zero if nothing is offloaded.
struct OffloadPlan : ExpertOffload {
  int64_t possible_layers = 0;
  int64_t experts_per_layer = 0;  // without a shared one
  int64_t expert_bytes = 0;

  [[nodiscard]] int64_t layer_bytes() const { return experts_per_layer * expert_bytes; }
  [[nodiscard]] int64_t host_bytes() const { return layers * layer_bytes(); }
};

// What a program will launch and how much memory it will hold and read, known before any weights are.
struct ProgramPlan {
  std::vector<RolePlan> operations;     // in the order of first use
  int64_t weight_bytes = 0;             // on the device
  int64_t bytes_per_decoded_token = 0;  // of weights; of experts, only those that one token picks
  KvFormat kv_format = KvFormat::kBFloat16;
  StateLayout state = StateLayout();
  int64_t activation_bytes = 0;                               // with the kernels' workspace
  int64_t step_tokens = std::numeric_limits<int64_t>::max();  // the most that those serve
  std::string activation_warning = {};                        // ActivationChooser's
  OffloadPlan offload = {};

  // `why_unquantized` is told of the kernels that lack nothing but quantised activations.
  void add(std::string_view role, const OperationPlan& plan, std::string_view why_unquantized = {},
           int64_t decoded_bytes = 0);
  [[nodiscard]] int64_t workspace_bytes() const;
  // Refuses a kernel that was chosen for an operation that the plan lacks.
  void require_choices_used(const PlanOptions& options) const;
};

}  // namespace nybble
