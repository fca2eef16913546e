// How blocks keep their rank's share. A block reads its tensors whole, which touches no weights, and then
// cuts them. With one rank, none of this changes anything.
#pragma once

#include "nybble/models/blocks/scope.h"

namespace nybble {

// The rank's run of `total` things that `module` has, such as "heads". Refuses to leave any rank without.
// `remedy` follows the refusal.
Slice own_share(const Scope& module, std::string_view things, int64_t total, int64_t unit = 1,
                std::string_view remedy = {});

// In how many columns at a time a weight can be cut, whatever format it is given later.
int64_t column_unit(const Scope& module, WeightId weight);

// Of each of the weight's matrices, with its bias. These give `weight` back.
WeightId keep_rows(const Scope& module, WeightId weight, const std::vector<Slice>& rows);
// The ranks' products then add up to the whole, so only the first keeps the bias.
WeightId keep_columns(const Scope& module, WeightId weight, Slice columns);
void keep_experts(const Scope& module, WeightId weight, Slice experts);

std::vector<float> keep_values(const std::vector<float>& values, const std::vector<Slice>& kept);

// Makes a block's output of the ranks' parts of it.
Value sum_of_parts(const Scope& module, Value part);

}  // namespace nybble
