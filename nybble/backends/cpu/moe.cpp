// Sorts the tokens' choices by expert, so that each expert's weights are read once for a panel of tokens.
#include <algorithm>
#include <utility>

#include "nybble/backends/cpu/kernels.h"
#include "nybble/backends/cpu/panels.h"
#include "nybble/backends/host/routing.h"
#include "nybble/core/parallel_for.h"

namespace nybble::cpu {
namespace {

// The workspace of one pass. With a null start, it only counts its bytes.
class Workspace {
 public:
  Workspace(const MoeOp& op, int64_t tokens, std::byte* start) : start_(start) {
    const int64_t slots = tokens * op.slots();
    choices = take<host::ExpertChoice>(slots);
    cursors = take<int32_t>(op.experts());
    panels = take<Panel>(op.experts() + slots / kPanelTokens);
    slot_tokens = take<int32_t>(slots);
    slot_weights = take<float>(slots);
    activated = MatrixView::dense(take<float>(slots * op.width()), DType::kFloat32, slots, op.width());
    storage = take<std::byte>(std::max(PanelProducts::storage_bytes(op.gate_up, slots),
                                       PanelProducts::storage_bytes(op.down, slots)));
  }

  [[nodiscard]] int64_t bytes() const { return bytes_; }

  host::ExpertChoice* choices;  // [tokens, op.slots()]
  int32_t* cursors;             // [experts]
  Panel* panels;
  int32_t* slot_tokens;  // [slots]
  float* slot_weights;   // [slots]
  MatrixView activated;  // [slots, width]
  std::byte* storage;    // for one product's panels, and then the other's

 private:
  template <class Element>
  Element* take(int64_t count) {
    const int64_t offset = std::exchange(bytes_, bytes_ + round_up(count * int64_t{sizeof(Element)}, 256));
    return start_ != nullptr ? reinterpret_cast<Element*>(start_ + offset) : nullptr;
  }

  std::byte* start_;
  int64_t bytes_ = 0;
};

void route(const MoeOp& op, const RouterInput& router, int64_t first, int64_t tokens,
           host::ExpertChoice* choices) {
  parallel_for(tokens, items_per_task(op.router_experts() * op.top_k), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token)
      host::fill_slots(op, router, first + token, choices + token * op.slots());
  });
}

// A counting sort, which gives a slot to every choice of an expert that the weights hold.
std::span<const Panel> sort_by_expert(const MoeOp& op, std::span<const int32_t> experts, int64_t tokens,
                                      const Workspace& workspace) {
  const std::span choices(workspace.choices, tokens * op.slots());
  std::fill_n(workspace.cursors, op.experts(), 0);
  for (const host::ExpertChoice& choice : choices) {
    if (choice.expert != host::kNoExpert) ++workspace.cursors[choice.expert];
  }
  Panel* end = workspace.panels;
  int32_t first_slot = 0;
  for (const int32_t expert : experts) {
    const int32_t slots = std::exchange(workspace.cursors[expert], first_slot);
    end = cut_into_panels(expert, first_slot, slots, end);
    first_slot += slots;
  }
  for (int32_t index = 0; index < std::ssize(choices); ++index) {
    if (choices[index].expert == host::kNoExpert) continue;
    const int32_t slot = workspace.cursors[choices[index].expert]++;
    workspace.slot_tokens[slot] = index / op.slots();
    workspace.slot_weights[slot] = choices[index].weight;
  }
  return {workspace.panels, end};
}

Assessment assess(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  const double bytes = op.expected_experts(tokens) * static_cast<double>(op.bytes_per_expert());
  Assessment assessment{
      .microseconds = roofline_microseconds(device, bytes, op.flops(tokens)),
      .workspace_bytes = Workspace(op, std::min(tokens, kTokensPerPass), nullptr).bytes(),
      .precision = PanelProducts::precision(is_fp4(op.gate_up.format) || is_fp4(op.down.format))};
  assess_activations(op.gate_up, assessment);
  return assessment;
}

void add_shared_output(const MoeOp& op, const MoeOp::Arguments& arguments) {
  parallel_for(arguments.tokens(), items_per_task(op.hidden()), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const float weight = host::shared_weight(op, arguments.router, token);
      const float* shared = arguments.shared_output.row<float>(token);
      float* output = arguments.output.row<float>(token);
      for (int64_t column = 0; column < op.hidden(); ++column) output[column] += weight * shared[column];
    }
  });
}

void launch(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  const std::vector<int32_t> experts = host::experts_in_router_order(op, arguments.router.expert_map);
  for (int64_t first = 0; first < arguments.tokens(); first += kTokensPerPass) {
    const int64_t tokens = std::min(kTokensPerPass, arguments.tokens() - first);
    const Workspace workspace(op, tokens, context.workspace);
    route(op, arguments.router, first, tokens, workspace.choices);
    const std::span<const Panel> panels = sort_by_expert(op, experts, tokens, workspace);
    if (panels.empty()) {
      for (int64_t row = first; row < first + tokens; ++row)
        std::fill_n(arguments.output.row<float>(row), op.hidden(), 0);
      continue;
    }

    const PanelProducts gate_up(arguments.gate_up, op.activation, panels, workspace.storage);
    gate_up.gather(arguments.input.slice_rows(first, tokens), workspace.slot_tokens);
    gate_up.write(workspace.activated);

    const PanelProducts down(arguments.down, {}, panels, workspace.storage);
    down.gather(workspace.activated, nullptr);
    down.combine(arguments.output.slice_rows(first, tokens), workspace.slot_tokens, workspace.slot_weights);
  }
  if (op.adds_shared_output) add_shared_output(op, arguments);
}

}  // namespace

Kernel<MoeOp> moe_kernel() { return {"avx2_moe", Backend::kCpu, {Feature::kAvx2}, assess, launch}; }

}  // namespace nybble::cpu
