#include "nybble/models/quantize_weights.h"

#include "nybble/core/error.h"

namespace nybble {
namespace {

std::optional<WeightFormat> requested_format(WeightKind kind, const ModelOptions& options, bool has_experts) {
  if (kind == WeightKind::kAttention) return options.attention_format(has_experts);
  if (kind == WeightKind::kHead) return options.quantize_head;
  return kind == WeightKind::kMlp || kind == WeightKind::kExperts ? options.quantize : std::nullopt;
}

// Weights are never quantised twice: a second rounding would add its error to the first.
void give_format(WeightStack& stack, std::optional<WeightFormat> requested) {
  const auto format_of = [&](const WeightMatrix& matrix) {
    return is_quantized(matrix.format) ? matrix.format : requested.value_or(WeightFormat::kBFloat16);
  };
  const WeightMatrix& first = stack.matrices.front();
  stack.format = format_of(first);
  for (const WeightMatrix& matrix : stack.matrices) {
    require(format_of(matrix) == stack.format, matrix.name, " is ", name_of(matrix.format), " and ",
            first.name, " is ", name_of(first.format),
            ", but they run as one product and must share a format");
  }
  static_cast<void>(stack.shape());  // refuses widths that the format cannot hold
}

void require_format(const WeightStack& stack, std::optional<WeightFormat> asked, std::string_view action) {
  require(asked.value_or(stack.format) == stack.format, "cannot ", action, " ",
          name_of(asked.value_or(stack.format)), ": ", stack.matrices.front().name, " is already ",
          name_of(stack.format));
}

}  // namespace

void quantize_weights(Model& model, const ModelOptions& options) {
  const bool has_experts = model.program.has(WeightKind::kExperts);
  bool quantizes_any = false;
  const WeightMatrix* unreached = nullptr;  // the first projection that is stored in another format
  std::span<Weight> own = model.program.weights;
  if (model.drafter_request) own = own.first(model.drafter_request->first_weight.value_or(own.size()));
  for (Weight& weight : own) {
    WeightStack& stack = weight.stack;
    const std::optional<WeightFormat> requested = requested_format(weight.kind, options, has_experts);
    give_format(stack, requested);
    if (weight.kind == WeightKind::kHead) require_format(stack, requested, "quantise the output head to");
    if (weight.kind == WeightKind::kAttention)
      require_format(stack, options.quantize_attention, "give attention the format");
    if (!requested || weight.kind == WeightKind::kHead) continue;
    if (!is_quantized(stack.matrices.front().format)) {
      quantizes_any |= is_quantized(stack.format);
    } else if (unreached == nullptr && stack.format != requested && stack.format != options.quantize) {
      unreached = &stack.matrices.front();
    }
  }
  if (unreached == nullptr || !options.quantize) return;
  const std::string_view stored = name_of(unreached->format);
  const std::string_view requested = name_of(*options.quantize);
  require(quantizes_any, "cannot quantise to ", requested, ": every projection is already quantised (",
          unreached->name, " is ", stored, "); load the model as it is, or start from a plain checkpoint");
  model.warnings.push_back(concat("only the plain projections are quantised; those that are already ", stored,
                                  ", such as ", unreached->name, ", do not become ", requested));
}

}  // namespace nybble
