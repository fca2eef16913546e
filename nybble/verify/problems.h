// What each kernel is checked on. The sizes are small, and end inside a tile. Between them they take each
// weight format, KV format and dtype. Only the conformance suite takes the variants for MXFP4 scales of a
// very wide span.
#pragma once

#include <vector>

#include "nybble/plan/catalogue.h"

namespace nybble::verify {

template <class Op>
struct Problem {
  Op op;
  bool float16 = false;  // its activations are fp16, which only a GPU takes
};

// An operation without a specialisation does not link.
template <class Op>
std::vector<Problem<Op>> problems();

template <>
std::vector<Problem<EmbeddingOp>> problems();
template <>
std::vector<Problem<AddNormOp>> problems();
template <>
std::vector<Problem<JoinOp>> problems();
template <>
std::vector<Problem<LinearOp>> problems();
template <>
std::vector<Problem<RopeOp>> problems();
template <>
std::vector<Problem<AttentionOp>> problems();
template <>
std::vector<Problem<DeltaRuleOp>> problems();
template <>
std::vector<Problem<LatentStoreOp>> problems();
template <>
std::vector<Problem<SelectEntriesOp>> problems();
template <>
std::vector<Problem<LatentAttentionOp>> problems();
template <>
std::vector<Problem<MoeOp>> problems();
template <>
std::vector<Problem<FetchExpertsOp>> problems();
template <>
std::vector<Problem<SiluAndMulOp>> problems();
template <>
std::vector<Problem<SampleOp>> problems();
template <>
std::vector<Problem<AcceptOp>> problems();
template <>
std::vector<Problem<GatherOp>> problems();
template <>
std::vector<Problem<MhcPreOp>> problems();
template <>
std::vector<Problem<MhcPostOp>> problems();
template <>
std::vector<Problem<MhcPostPreOp>> problems();
template <>
std::vector<Problem<MhcHeadOp>> problems();
template <>
std::vector<Problem<MhcSinkhornOp>> problems();
template <>
std::vector<Problem<QuantizeOp>> problems();
template <>
std::vector<Problem<DequantizeOp>> problems();

}  // namespace nybble::verify
