#include "nybble/verify/problems.h"

#include <array>

namespace nybble::verify {
namespace {

using enum WeightFormat;

constexpr auto kWeightFormats = std::to_array({kNvfp4, kMxfp4, kFp8, kBFloat16});
constexpr auto kBlockFormats = std::to_array({BlockFormat::kNvfp4, BlockFormat::kMxfp4, BlockFormat::kMxfp8});
constexpr auto kDTypes = std::to_array({DType::kBFloat16, DType::kFloat16, DType::kFloat32});

std::vector<Activations> native_layouts() { return {Activations::kNativeFp4, Activations::kNativeFp4Rows}; }

MoeOp moe(WeightFormat format, Activations activations = Activations::kAsGiven) {
  constexpr int64_t kExperts = 8;
  constexpr int64_t kHidden = 416;
  constexpr int64_t kWidth = 160;
  return {.gate_up = {format, kExperts, 2 * kWidth, kHidden, true, activations},
          .down = {format, kExperts, kHidden, kWidth, false, activations},
          .top_k = 2,
          .activation = format == kMxfp4 ? GatedActivation::gpt_oss(7) : GatedActivation{}};
}

template <class Op>
std::vector<Problem<Op>> mhc_problems() {
  return {{Op{.shape = {.hidden = 1032}}}};
}

}  // namespace

template <>
std::vector<Problem<EmbeddingOp>> problems() {
  return {{{.table = {kBFloat16, 1, 301, 136}, .multiplier = 2}},
          {{.table = {kBFloat16, 1, 301, 136}, .copies = 4}}};
}

template <>
std::vector<Problem<AddNormOp>> problems() {
  return {{{.hidden = 2880, .update_scale = 0.5F}}};
}

template <>
std::vector<Problem<JoinOp>> problems() {
  return {{{.width = 1032, .parts = 3}}};
}

template <>
std::vector<Problem<LinearOp>> problems() {
  std::vector<Problem<LinearOp>> all;
  for (const WeightFormat format : kWeightFormats) {
    const LinearOp plain{{format, 1, 200, 1056}};
    all.push_back({plain});
    all.push_back({{{format, 1, 400, 416, true}}});
    all.push_back({{.weight = plain.weight, .norm = AddNormOp{.hidden = 1056, .update_scale = 0.5F}}});
    all.push_back({{.weight = {format, 1, 512, 96}, .groups = 2}});
    if (is_fp4(format)) all.push_back({plain, true});
    if (!is_quantized(format)) continue;
    for (const Activations own : is_fp4(format) ? native_layouts() : std::vector{Activations::kFp8}) {
      all.push_back({{{format, 1, 200, 1056, false, own}}});
      all.push_back({{{format, 1, 400, 416, true, own}}});
      all.push_back({{.weight = {format, 1, 512, 96, false, own}, .groups = 2}});
    }
  }
  return all;
}

template <>
std::vector<Problem<RopeOp>> problems() {
  std::vector<Problem<RopeOp>> all;
  for (const KvFormat format : kKvFormats) {
    all.push_back({{.heads = {4, 2, 64}, .magnitude = 1.25F, .kv_format = format}});
    all.push_back({{.heads = {4, 2, 128}, .kv_format = format}});
    all.push_back({{.heads = {2, 1, 256, true}, .kv_format = format, .unrotated = 192}});
  }
  return all;
}

template <>
std::vector<Problem<AttentionOp>> problems() {
  std::vector<Problem<AttentionOp>> all;
  for (const KvFormat format : kKvFormats) {
    const AttentionOp windowed{.heads = {8, 2, 64}, .scale = 0.125F, .window = 40, .kv_format = format};
    const AttentionOp plain{
        .heads = {is_quantized(format) ? 2 : 4, 2, 128}, .scale = 0.09F, .kv_format = format};
    const AttentionOp gated{.heads = {2, 1, 256, true}, .scale = 0.0625F, .kv_format = format};
    for (AttentionOp op : {windowed, plain, gated}) {
      all.push_back({op});
      op.longest_run = 1;
      op.rope = {.heads = op.heads, .kv_format = format, .unrotated = op.heads.gated ? 192 : 0};
      all.push_back({op});
    }
    for (AttentionOp op : {windowed, plain, gated}) {
      op.longest_run = 5;
      all.push_back({op});
    }
  }
  // These have so many keys that a prompt's are split among blocks.
  for (const KvFormat format : {KvFormat::kBFloat16, KvFormat::kFp8E4m3}) {
    for (const HeadShape heads : {HeadShape{2, 1, 64}, {1, 1, 128}, {1, 1, 256, true}})
      all.push_back({{.heads = heads, .scale = 0.09F, .window = 330, .kv_format = format}});
  }
  return all;
}

template <>
std::vector<Problem<DeltaRuleOp>> problems() {
  return {{{.heads = {1, 2, 128, 128}, .saved_tokens = 3, .takes_short_runs = true}},
          // Random histories do not agree on a key head's tail, as real ones do, so prompts share none.
          {{.heads = {2, 2, 128, 128}}},
          {{.heads = {3, 3, 64, 64, true}}}};
}

template <>
std::vector<Problem<MoeOp>> problems() {
  MoeOp sigmoid = moe(kNvfp4);
  sigmoid.score = RouterScore::kSigmoid;
  sigmoid.shared_expert = true;
  MoeOp gated = moe(kNvfp4);
  gated.shared_expert = gated.gates_shared = true;
  MoeOp apart = moe(kNvfp4);
  apart.adds_shared_output = apart.gates_shared = true;
  MoeOp hashed = moe(kMxfp4);
  hashed.score = RouterScore::kSqrtSoftplus;
  hashed.adds_shared_output = hashed.routes_by_token = true;
  std::vector<Problem<MoeOp>> all = {{sigmoid}, {gated}, {apart}, {hashed}};
  for (const WeightFormat format : kWeightFormats) {
    all.push_back({moe(format)});
    if (is_fp4(format)) all.push_back({moe(format), true});
  }
  for (const WeightFormat format : {kMxfp4, kFp8}) all.push_back({moe(format, Activations::kFp8)});
  for (const WeightFormat format : {kMxfp4, kNvfp4}) {
    for (const Activations layout : native_layouts()) all.push_back({moe(format, layout)});
  }
  return all;
}

template <>
std::vector<Problem<FetchExpertsOp>> problems() {
  MoeOp hashed = moe(kMxfp4);
  hashed.shared_expert = hashed.routes_by_token = true;
  return {{{moe(kNvfp4), 11}}, {{hashed, 7}}, {{moe(kNvfp4), 9, 2}}};
}

template <>
std::vector<Problem<SiluAndMulOp>> problems() {
  return {{{776, DType::kBFloat16}}, {{776, DType::kFloat16, 1.5F}}, {{776, DType::kFloat32}}};
}

template <>
std::vector<Problem<SampleOp>> problems() {
  return {{{5003}}};
}

template <>
std::vector<Problem<AcceptOp>> problems() {
  return {{AcceptOp{}}};
}

template <>
std::vector<Problem<GatherOp>> problems() {
  return {{{2888}}};
}

template <>
std::vector<Problem<MhcPreOp>> problems() {
  return mhc_problems<MhcPreOp>();
}

template <>
std::vector<Problem<MhcPostOp>> problems() {
  return mhc_problems<MhcPostOp>();
}

template <>
std::vector<Problem<MhcPostPreOp>> problems() {
  return mhc_problems<MhcPostPreOp>();
}

template <>
std::vector<Problem<MhcHeadOp>> problems() {
  return mhc_problems<MhcHeadOp>();
}

template <>
std::vector<Problem<MhcSinkhornOp>> problems() {
  return {{MhcSinkhornOp{}}};
}

template <>
std::vector<Problem<QuantizeOp>> problems() {
  std::vector<Problem<QuantizeOp>> all;
  for (const DType dtype : kDTypes) {
    for (const BlockFormat format : kBlockFormats) all.push_back({{{format, 800}, dtype}});
    all.push_back({{.shape = {BlockFormat::kNvfp4, 800}, .dtype = dtype, .silu_and_mul = true}});
  }
  return all;
}

template <>
std::vector<Problem<DequantizeOp>> problems() {
  std::vector<Problem<DequantizeOp>> all;
  for (const DType dtype : kDTypes) {
    for (const BlockFormat format : kBlockFormats) all.push_back({{{format, 800}, dtype}});
  }
  return all;
}

}  // namespace nybble::verify
