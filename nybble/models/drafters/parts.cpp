#include "nybble/models/drafters/parts.h"

#include <algorithm>

#include "nybble/ops/join.h"

namespace nybble {

void join(Program& program, const std::vector<JoinPart>& parts, float epsilon) {
  const JoinOp op{parts.front().input.columns, static_cast<int>(parts.size()), epsilon};
  const auto arguments = [parts](const JoinOp&, Frame& frame) {
    JoinOp::Arguments all;
    std::ranges::transform(parts, std::begin(all.parts), [&](const JoinPart& part) {
      return JoinOp::Part{frame.read(part.input), part.added ? frame.read(*part.added) : MatrixView{},
                          frame.vector(part.norm), frame.write(part.output)};
    });
    return all;
  };
  program.body.emplace_back("join", Call<JoinOp>{[op](const Target&) { return op; }, arguments});
}

DrafterRequest& start_drafter(Model& model) {
  if (!model.drafter_request) fail("no drafter was asked for");
  model.drafter_request->first_weight = model.program.weights.size();
  return *model.drafter_request;
}

WeightId model_weight(const Program& program, WeightKind kind) {
  const auto found = std::ranges::find(program.weights, kind, &Weight::kind);
  return WeightId{static_cast<size_t>(found - program.weights.begin())};
}

WeightId borrow_head(Program& program) {
  const WeightId head = model_weight(program, WeightKind::kHead);
  Weight copy = program[head];
  copy.tied_to = head;
  return program.add_weight(std::move(copy));
}

void require_stored_mtp(const Scope& module, const DrafterRequest& request) {
  require(request.generate_weights || module.source().stores(module.name()),
          "the speculative method mtp needs the checkpoint's MTP head, but it has no ", module.name(),
          ".weight: many conversions leave the head out. Use one that keeps it, or the method ngram");
}

}  // namespace nybble
