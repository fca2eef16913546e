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
    const int64_t slots = tokens * op.top_k;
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

  host::ExpertChoice* choices;  // [tokens, top_k]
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

void route(const MoeOp& op, const MatrixView& logits, host::ExpertChoice* choices) {
  parallel_for(logits.rows, items_per_task(op.experts() * op.top_k), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token)
      host::route_token(op, logits.row<float>(token), choices + token * op.top_k);
  });
}

// A counting sort, which gives every choice a slot.
std::span<const Panel> sort_by_expert(const MoeOp& op, int64_t tokens, const Workspace& workspace) {
  const std::span choices(workspace.choices, tokens * op.top_k);
  std::fill_n(workspace.cursors, op.experts(), 0);
  for (const host::ExpertChoice& choice : choices) ++workspace.cursors[choice.expert];
  Panel* end = workspace.panels;
  int32_t first_slot = 0;
  for (int64_t expert = 0; expert < op.experts(); ++expert) {
    const int32_t slots = std::exchange(workspace.cursors[expert], first_slot);
    end = cut_into_panels(expert, first_slot, slots, end);
    first_slot += slots;
  }
  for (int32_t index = 0; index < std::ssize(choices); ++index) {
    const int32_t slot = workspace.cursors[choices[index].expert]++;
    workspace.slot_tokens[slot] = index / op.top_k;
    workspace.slot_weights[slot] = choices[index].weight;
  }
  return {workspace.panels, end};
}

Assessment assess(const MoeOp& op, int64_t tokens, const DeviceDescription& device) {
  const double bytes = op.expected_experts(tokens) * static_cast<double>(op.bytes_per_expert());
  return {.microseconds = roofline_microseconds(device, bytes, op.flops(tokens)),
          .workspace_bytes = Workspace(op, std::min(tokens, kTokensPerPass), nullptr).bytes(),
          .precision = PanelProducts::precision(is_fp4(op.gate_up.format) || is_fp4(op.down.format))};
}

void launch(const MoeOp& op, const MoeOp::Arguments& arguments, const LaunchContext& context) {
  for (int64_t first = 0; first < arguments.tokens(); first += kTokensPerPass) {
    const int64_t tokens = std::min(kTokensPerPass, arguments.tokens() - first);
    const Workspace workspace(op, tokens, context.workspace);
    route(op, arguments.router_logits.slice_rows(first, tokens), workspace.choices);
    const std::span<const Panel> panels = sort_by_expert(op, tokens, workspace);

    const PanelProducts gate_up(arguments.gate_up, op.activation, panels, workspace.storage);
    gate_up.gather(arguments.input.slice_rows(first, tokens), workspace.slot_tokens);
    gate_up.write(workspace.activated);

    const PanelProducts down(arguments.down, {}, panels, workspace.storage);
    down.gather(workspace.activated, nullptr);
    down.combine(arguments.output.slice_rows(first, tokens), workspace.slot_tokens, workspace.slot_weights);
  }
}

}  // namespace

Kernel<MoeOp> moe_kernel() { return {"avx2_moe", Backend::kCpu, {Feature::kAvx2}, assess, launch}; }

}  // namespace nybble::cpu
