// Generated arguments for every operation, with its outputs among the trial's results.
#pragma once

#include "nybble/plan/catalogue.h"
#include "nybble/verify/trial.h"

namespace nybble::verify {

// From this many tokens on, one expert of an MoE layer gets them all, and the next none. That is more than a
// tile of any kernel, and past the 128 rows to which block scales are padded.
constexpr int64_t kCrowdedTokens = 141;

EmbeddingOp::Arguments arguments(const EmbeddingOp& op, Trial& trial);
AddNormOp::Arguments arguments(const AddNormOp& op, Trial& trial);
JoinOp::Arguments arguments(const JoinOp& op, Trial& trial);
LinearOp::Arguments arguments(const LinearOp& op, Trial& trial);
RopeOp::Arguments arguments(const RopeOp& op, Trial& trial);
AttentionOp::Arguments arguments(const AttentionOp& op, Trial& trial);
DeltaRuleOp::Arguments arguments(const DeltaRuleOp& op, Trial& trial);
LatentStoreOp::Arguments arguments(const LatentStoreOp& op, Trial& trial);
SelectEntriesOp::Arguments arguments(const SelectEntriesOp& op, Trial& trial);
LatentAttentionOp::Arguments arguments(const LatentAttentionOp& op, Trial& trial);
MoeOp::Arguments arguments(const MoeOp& op, Trial& trial);
FetchExpertsOp::Arguments arguments(const FetchExpertsOp& op, Trial& trial);
SiluAndMulOp::Arguments arguments(const SiluAndMulOp& op, Trial& trial);
SampleOp::Arguments arguments(const SampleOp& op, Trial& trial);
AcceptOp::Arguments arguments(const AcceptOp& op, Trial& trial);
GatherOp::Arguments arguments(const GatherOp& op, Trial& trial);
MhcPreOp::Arguments arguments(const MhcPreOp& op, Trial& trial);
MhcPostOp::Arguments arguments(const MhcPostOp& op, Trial& trial);
MhcPostPreOp::Arguments arguments(const MhcPostPreOp& op, Trial& trial);
MhcHeadOp::Arguments arguments(const MhcHeadOp& op, Trial& trial);
MhcSinkhornOp::Arguments arguments(const MhcSinkhornOp& op, Trial& trial);
QuantizeOp::Arguments arguments(const QuantizeOp& op, Trial& trial);
DequantizeOp::Arguments arguments(const DequantizeOp& op, Trial& trial);

}  // namespace nybble::verify
