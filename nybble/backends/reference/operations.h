// The definition of every operation: plain loops in double. To stay short they allocate as they please,
// which no other back end may do.
#pragma once

#include <span>
#include <vector>

#include "nybble/plan/catalogue.h"

namespace nybble::reference {

void run(const EmbeddingOp& op, const EmbeddingOp::Arguments& arguments);
void run(const JoinOp& op, const JoinOp::Arguments& arguments);
void run(const AddNormOp& op, const AddNormOp::Arguments& arguments);
void run(const LinearOp& op, const LinearOp::Arguments& arguments);
void run(const RopeOp& op, const RopeOp::Arguments& arguments);
void run(const AttentionOp& op, const AttentionOp::Arguments& arguments);
void run(const DeltaRuleOp& op, const DeltaRuleOp::Arguments& arguments);
void run(const LatentStoreOp& op, const LatentStoreOp::Arguments& arguments);
void run(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments);
void run(const LatentAttentionOp& op, const LatentAttentionOp::Arguments& arguments);
void run(const MoeOp& op, const MoeOp::Arguments& arguments);
void run(const FetchExpertsOp& op, const FetchExpertsOp::Arguments& arguments);
void run(const SampleOp& op, const SampleOp::Arguments& arguments);
void run(const AcceptOp& op, const AcceptOp::Arguments& arguments);
void run(const GatherOp& op, const GatherOp::Arguments& arguments);
void run(const MhcPreOp& op, const MhcPreOp::Arguments& arguments);
void run(const MhcPostOp& op, const MhcPostOp::Arguments& arguments);
void run(const MhcPostPreOp& op, const MhcPostPreOp::Arguments& arguments);
void run(const MhcHeadOp& op, const MhcHeadOp::Arguments& arguments);
void run(const MhcSinkhornOp& op, const MhcSinkhornOp::Arguments& arguments);
void run(const SiluAndMulOp& op, const SiluAndMulOp::Arguments& arguments);
void run(const QuantizeOp& op, const QuantizeOp::Arguments& arguments);
void run(const DequantizeOp& op, const DequantizeOp::Arguments& arguments);

// The indexer's score for each entry that `token` sees.
std::vector<double> index_scores(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments,
                                 int64_t token);

// values = values / √(mean(values²) + epsilon) · weight
void rms_normalize(std::span<double> values, const float* weight, double epsilon);

}  // namespace nybble::reference
