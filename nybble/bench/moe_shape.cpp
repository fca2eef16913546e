#include "nybble/bench/moe_shape.h"

#include "nybble/core/error.h"
#include "nybble/verify/generated_stack.h"

namespace nybble::bench {
namespace {

constexpr int64_t kMostColumns = 1 << 16;
constexpr int64_t kMostExperts = 1 << 12;

WeightFormat parse_format(std::string_view name) {
  for (const WeightFormat format :
       {WeightFormat::kNvfp4, WeightFormat::kMxfp4, WeightFormat::kFp8, WeightFormat::kBFloat16}) {
    if (name == name_of(format)) return format;
  }
  fail("format must be nvfp4, mxfp4, fp8 or bf16, not '", name, "'");
}

GatedActivation parse_activation(std::string_view name) {
  if (name == "silu") return {};
  if (name == "clamped-silu") return {.limit = 10};
  if (name == "gpt-oss") return GatedActivation::gpt_oss(7);
  fail("activation must be silu, clamped-silu or gpt-oss, not '", name, "'");
}

void check_range(std::string_view name, int64_t value, int64_t most) {
  require(value >= 1 && value <= most, name, " must be from 1 to ", most, ", not ", value);
}

void check_columns(std::string_view name, int64_t columns, WeightFormat format) {
  check_range(name, columns, kMostColumns);
  require(columns % block_size(format) == 0, name, " must be a multiple of ", block_size(format), " for ",
          name_of(format), ", not ", columns);
}

int64_t set_bytes(const MoeOp& op, bool bias, Backend backend) {
  return generated_stack(op.gate_up, bias, 0).arena_bytes(backend, op.activations()) +
         generated_stack(op.down, bias, 0).arena_bytes(backend, op.activations());
}

}  // namespace

std::vector<std::pair<std::string_view, MoeShape>> named_moe_shapes() {
  return {{"gpt-oss-20b", {"mxfp4", 2880, 2880, 32, 4, true, "gpt-oss"}},
          {"gpt-oss-120b", {"mxfp4", 2880, 2880, 128, 4, true, "gpt-oss"}},
          {"qwen3-30b-a3b", {"nvfp4", 2048, 768, 128, 8, false, "silu"}},
          // Without the shared expert.
          {"qwen3.6-35b-a3b", {"nvfp4", 2048, 512, 256, 8, false, "silu"}},
          // With a softmax router and without the shared expert.
          {"deepseek-v4-flash", {"mxfp4", 4096, 2048, 256, 6, false, "clamped-silu"}}};
}

MoeOp make_moe_op(const MoeShape& shape, Activations activations) {
  const WeightFormat format = parse_format(shape.format);
  check_columns("hidden", shape.hidden, format);
  check_columns("width", shape.width, format);
  check_range("experts", shape.experts, kMostExperts);
  check_range("top_k", shape.top_k, shape.experts);
  const MoeOp op{.gate_up = {format, shape.experts, 2 * shape.width, shape.hidden, true, activations},
                 .down = {format, shape.experts, shape.hidden, shape.width, false, activations},
                 .top_k = static_cast<int>(shape.top_k),
                 .activation = parse_activation(shape.activation)};
  op.validate_settings();
  return op;
}

GeneratedMoeWeights::GeneratedMoeWeights(Device& device, const MoeOp& op, bool bias, int64_t sets)
    : arena_(device, sets * set_bytes(op, bias, device.description().backend), "the benchmark's weights") {
  for (int64_t set = 0; set < sets; ++set) {
    sets_.push_back(
        {.gate_up = generated_stack(op.gate_up, bias, 2 * set).pack(arena_, {}, op.gate_up.activations),
         .down = generated_stack(op.down, bias, 2 * set + 1).pack(arena_, {}, op.down.activations)});
  }
}

}  // namespace nybble::bench
