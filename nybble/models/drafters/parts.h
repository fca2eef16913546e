// What all drafters are made of.
#pragma once

#include "nybble/models/blocks/blocks.h"

namespace nybble {

// One of a JoinOp's. Its values are all as wide as those of the others.
struct JoinPart {
  Value input;
  std::optional<VectorId> norm;
  Value output;
  std::optional<Value> added = {};
};

void join(Program& program, const std::vector<JoinPart>& parts, float epsilon);

// Call it before the drafter's first weight is added.
DrafterRequest& start_drafter(Model& model);

// The model's embedding or head.
WeightId model_weight(const Program& program, WeightKind kind);
// The model's head, as a weight of the drafter. They share memory unless the drafter's is quantised further.
WeightId borrow_head(Program& program);

// Refuses an MTP head that the files lack. `module` is one that every such head has.
void require_stored_mtp(const Scope& module, const DrafterRequest& request);

}  // namespace nybble
