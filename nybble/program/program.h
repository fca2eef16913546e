// A model as a flat list of operations. It is recorded once, with no device in sight, and fusion, planning,
// buffers, profiling and export all work from it.
#pragma once

#include <any>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "nybble/layers/weight_stack.h"
#include "nybble/program/operands.h"
#include "nybble/state/layout.h"

namespace nybble {

// Which quantising option applies.
enum class WeightKind : uint8_t { kEmbedding, kAttention, kMlp, kRouter, kExperts, kHead };

struct Weight {
  WeightKind kind = WeightKind::kMlp;
  WeightStack stack;
  // The module of each of an expert's matrices. An expert's are below `experts_module`, and then its number.
  std::vector<std::string> modules = {};
  std::string experts_module = {};
  std::optional<WeightId> tied_to = {};  // whose memory it shares, while their formats agree
};

// What is settled only after a program is recorded.
struct Target {
  std::span<const Weight> weights = {};
  DType activation_dtype = DType::kFloat32;
  KvFormat kv_format = KvFormat::kBFloat16;
  int64_t draft_tokens = 0;
  int64_t max_context = 1;  // every position is below it

  [[nodiscard]] WeightShape shape(WeightId weight) const {
    return weights[static_cast<size_t>(weight)].stack.shape();
  }
};

// Any operation of the catalogue. Its arguments are made for each launch.
template <class Op>
struct Call {
  std::function<Op(const Target&)> op;
  std::function<typename Op::Arguments(const Op&, Frame&)> arguments;
};

// The steps in which a node runs.
struct StepFilter {
  std::optional<bool> has_drafts = {};
  std::optional<bool> only_decodes = {};  // every run is one token
  std::optional<bool> one_token = {};

  [[nodiscard]] bool admits(const StepInput& step) const {
    // Only steps with drafts have empty runs.
    const bool decodes = !step.has_drafts && step.batch.short_runs == step.tokens;
    const auto allows = [](std::optional<bool> wanted, bool given) {
      return wanted.value_or(given) == given;
    };
    return allows(has_drafts, step.has_drafts) && allows(only_decodes, decodes) &&
           allows(one_token, step.tokens == 1);
  }
};

// A node's operands, in the order that it asks for them.
struct Uses {
  std::vector<Value> reads;
  std::vector<Value> writes;
  std::vector<WeightId> weights;
  std::vector<StateId> rows;
  bool slots = false;

  static Uses of(const std::function<void(Frame&)>& make_arguments);
};

struct Node {
  template <class Op>
  Node(std::string_view node_role, Call<Op> node_call, StepFilter node_filter = {})
      : role(node_role),
        uses(Uses::of([&](Frame& frame) { node_call.arguments(Op{}, frame); })),
        call(std::move(node_call)),
        filter(node_filter) {}

  // Null for another operation.
  template <class Op>
  [[nodiscard]] const Call<Op>* as() const {
    return std::any_cast<Call<Op>>(&call);
  }

  std::string_view role;  // its place in the model: "qkv", "router", "head" ...
  Uses uses;
  std::any call;
  StepFilter filter;
};

enum class Precision : uint8_t { kActivation, kFloat32 };
enum class Height : uint8_t { kTokens, kLogitRows };

// Nodes from token ids to logits.
struct Pass {
  std::vector<Node> body;
  std::vector<Node> head;
  Value logits;
};

// A second, small model that guesses the next tokens. Its row at position i takes a state at i and the token
// at i + 1, and has the logits of the token at i + 2. Its values, weights and Rows are among the Program's,
// so its nodes may use any of the model's. The first of them to ask for some Rows must be the one that writes
// them.
struct DrafterProgram {
  std::vector<Node> intake;  // makes `state` of the model's values, for all of a step's rows
  Pass pass;                 // from `state` and the step's tokens, which are the model's ids
  Value state;
  // What a later pass takes for `state`, so as wide and as precise. Only the rows that have logits are read.
  Value next_state;
  std::vector<int32_t> token_ids = {};  // the model's id for each logit; empty if it is the logit's index
};

struct Program {
  struct Matrix {
    int64_t columns = 0;
    Precision precision = Precision::kActivation;
    Height height = Height::kTokens;
  };

  std::vector<Node> body;  // runs once a step
  std::vector<Node> head;  // makes logits of some of the step's rows, and may run again for others
  Value logits;
  std::optional<DrafterProgram> drafter;

  std::vector<Matrix> matrices;
  std::vector<Weight> weights;
  std::vector<std::vector<float>> vectors;  // short ones, such as a norm's weights
  std::vector<std::function<StateKind(const Target&)>> states;

  Value add_value(int64_t columns, Precision precision = Precision::kActivation,
                  Height height = Height::kTokens);
  WeightId add_weight(Weight weight);
  VectorId add_vector(std::vector<float> values);
  StateId add_state(std::function<StateKind(const Target&)> kind);
  // Gives what `record` puts in `body`, `head` and `logits`, which it finds empty and leaves as they were.
  Pass record_apart(const std::function<void()>& record);
  // Every list of nodes, in the order that a step runs them.
  [[nodiscard]] std::vector<const std::vector<Node>*> sections() const;

  [[nodiscard]] Weight& operator[](WeightId weight) { return weights[static_cast<size_t>(weight)]; }
  [[nodiscard]] const Weight& operator[](WeightId weight) const {
    return weights[static_cast<size_t>(weight)];
  }
  // The weight that holds its memory: itself, unless it is tied.
  [[nodiscard]] WeightId owner_of(WeightId weight) const;
  // The owners of those that some node uses, in the order of first use.
  [[nodiscard]] std::vector<WeightId> used_weights() const;
  [[nodiscard]] bool has(WeightKind kind) const;
};

}  // namespace nybble
