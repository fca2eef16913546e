#include "nybble/engine/options.h"

#include <algorithm>

#include "nybble/core/comma_separated.h"

namespace nybble {
namespace {

constexpr int64_t kMostBatchedTokens = 1 << 17;

void check_operation_name(std::string_view name) {
  const std::vector<std::string_view> known = DecoderKernelLists<>::operation_names();
  require(std::ranges::count(known, name) > 0, "there is no operation named '", name,
          "' to choose a kernel for; the operations are ", comma_separated(known));
}

ActivationRequest parse_activations(std::string_view name) {
  if (name == "auto") return ActivationRequest::kAuto;
  if (name == "bf16") return ActivationRequest::kUnchanged;
  if (name == "fp8") return ActivationRequest::kFp8;
  require(name == "fp4", "activations must be auto, bf16, fp8 or fp4, not '", name, "'");
  return ActivationRequest::kFp4;
}

std::optional<KvFormat> parse_kv_format(std::string_view name) {
  if (name == "auto") return std::nullopt;
  if (name == "bfloat16") return KvFormat::kBFloat16;  // as SGLang and vLLM also spell it
  if (name == "fp8") return KvFormat::kFp8E4m3;        // as in vLLM
  const auto name_of_format = [](KvFormat format) { return name_of(format); };
  const auto* found = std::ranges::find(kKvFormats, name, name_of_format);
  require(found != kKvFormats.end(), "kv_cache_dtype must be one of auto, ",
          comma_separated(kKvFormats, name_of_format), ", not '", name, "'");
  return *found;
}

}  // namespace

void check_options(const EngineOptions& options, int64_t max_positions) {
  parse_kv_format(options.kv_cache_dtype);
  parse_activations(options.activations);
  if (const auto length = options.max_model_len) {
    require(*length >= 1 && *length <= max_positions, "max_model_len must be from 1 to ", max_positions,
            ", the model's limit, not ", *length);
  }
  if (const auto tokens = options.max_num_batched_tokens) {
    require(*tokens >= 1 && *tokens <= kMostBatchedTokens, "max_num_batched_tokens must be from 1 to ",
            kMostBatchedTokens, ", not ", *tokens);
  }
  const int64_t pages = options.num_gpu_blocks_override.value_or(1);
  require(pages >= 1, "num_gpu_blocks_override must be at least 1, not ", pages);
  require(options.max_num_seqs >= 1, "max_num_seqs must be at least 1, not ", options.max_num_seqs);
  require(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1,
          "gpu_memory_utilization must be above 0 and at most 1, not ", options.gpu_memory_utilization);
  for (const auto& [operation, kernel] : options.kernels) check_operation_name(operation);
}

StepLimits step_limits(const EngineOptions& options, const DeviceDescription& device) {
  // A step cannot be interrupted, so the CPU takes short ones.
  const int64_t tokens =
      options.max_num_batched_tokens.value_or(device.backend == Backend::kCuda ? 2048 : 256);
  return {.tokens = tokens, .sequences = std::min(options.max_num_seqs, tokens)};
}

DecoderOptions decoder_options(const EngineOptions& options, const DeviceDescription& device) {
  require(options.activations != "bf16" || device.activation_dtype() == DType::kBFloat16,
          "bf16 activations need a GPU; the ", name_of(device.backend), " device keeps them in ",
          name_of(device.activation_dtype()));
  // Enough rows that Engine::logits() need not read the head again for every few tokens.
  constexpr int64_t kFewestLogitRows = 32;
  const StepLimits limits = step_limits(options, device);
  return {.plan = {limits.tokens, options.kernels},
          .max_logit_rows = std::clamp(kFewestLogitRows, limits.sequences, limits.tokens),
          .activations = parse_activations(options.activations),
          .fuse = options.fuse,
          .kv_format = parse_kv_format(options.kv_cache_dtype)};
}

DecoderPlan plan_decoder(const Model& model, const EngineOptions& options, const DeviceDescription& device) {
  return Decoder(model, device, decoder_options(options, device)).plan();
}

}  // namespace nybble
