#include "nybble/engine/options.h"

#include <algorithm>

#include "nybble/core/comma_separated.h"
#include "nybble/engine/option_table.h"
#include "nybble/scheduling/prompt_lookup.h"

namespace nybble {
namespace {

// A wrong draft wakes experts for nothing, so a short match is not worth following.
constexpr int64_t kUsualShortestMatch = 3;
constexpr int64_t kUsualLongestMatch = 5;
// Bounds the time that a scan of repetitive text takes.
constexpr int64_t kLongestMatch = 64;

void check_operation_name(std::string_view name) {
  const std::vector<std::string_view> known = ProgramKernelLists<>::operation_names();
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

std::pair<int64_t, int64_t> match_lengths(const SpeculationOptions& options) {
  const int64_t longest =
      options.prompt_lookup_max.value_or(std::max(kUsualLongestMatch, options.prompt_lookup_min.value_or(1)));
  return {options.prompt_lookup_min.value_or(std::min(kUsualShortestMatch, longest)), longest};
}

void check_speculation(const SpeculationOptions& options, std::optional<int64_t> step_tokens) {
  const int64_t tokens = options.num_speculative_tokens;
  require(tokens >= 1 && tokens < kLargestGraph, "num_speculative_tokens must be from 1 to ",
          kLargestGraph - 1, ", not ", tokens);
  if (step_tokens) {
    require(tokens < *step_tokens, "num_speculative_tokens, ", tokens,
            ", must be less than max_num_batched_tokens, ", *step_tokens);
  }
  for (const auto& [name, length] : {std::pair{"prompt_lookup_min", options.prompt_lookup_min.value_or(1)},
                                     {"prompt_lookup_max", options.prompt_lookup_max.value_or(1)}}) {
    require(length >= 1 && length <= kLongestMatch, name, " must be from 1 to ", kLongestMatch, ", not ",
            length);
  }
  const auto [shortest, longest] = match_lengths(options);
  require(shortest <= longest, "prompt_lookup_min, ", shortest, ", must be at most prompt_lookup_max, ",
          longest);
}

}  // namespace

void check_options(const EngineOptions& options, int64_t max_positions) {
  parse_kv_format(options.kv_cache_dtype);
  parse_activations(options.activations);
  if (const auto length = options.max_model_len) {
    require(*length >= 1 && *length <= max_positions, "max_model_len must be from 1 to ", max_positions,
            ", the model's limit, not ", *length);
  }
  check_ranges(options);
  require(!options.expert_cache_size || options.offload_experts, "expert_cache_size needs offload_experts");
  for (const auto& [operation, kernel] : options.kernels) check_operation_name(operation);
  if (options.speculative_config)
    check_speculation(*options.speculative_config, options.max_num_batched_tokens);
}

StepLimits step_limits(const EngineOptions& options, const DeviceDescription& device) {
  constexpr int64_t kGpuStep = 2048;
  // A step cannot be interrupted, so the CPU takes short ones.
  const int64_t shared_tokens =
      options.max_num_batched_tokens.value_or(device.backend == Backend::kCuda ? kGpuStep : 256);
  // Hopper reads a prompt faster in longer ones. fit_to_memory() keeps those only if there is room to spare.
  constexpr int64_t kLongStep = 8192;
  const int64_t lone_tokens = device.has(Feature::kWarpgroupMma) && !options.offload_experts
                                  ? std::clamp(options.max_model_len.value_or(kLongStep), kGpuStep, kLongStep)
                                  : shared_tokens;
  return {.tokens = options.max_num_batched_tokens.value_or(lone_tokens),
          .sequences = std::min(options.max_num_seqs, shared_tokens),
          .draft_tokens = options.speculative_config ? options.speculative_config->num_speculative_tokens : 0,
          .most_shared_tokens = shared_tokens};
}

std::shared_ptr<Drafter> make_drafter(const EngineOptions& options) {
  if (!options.speculative_config) return nullptr;
  const auto [shortest, longest] = match_lengths(*options.speculative_config);
  return std::make_shared<PromptLookup>(shortest, longest);
}

ExecutorOptions executor_options(const EngineOptions& options, const DeviceDescription& device) {
  require(options.activations != "bf16" || device.activation_dtype() == DType::kBFloat16,
          "bf16 activations need a GPU; the ", name_of(device.backend), " device keeps them in ",
          name_of(device.activation_dtype()));
  // Enough rows that Engine::logits() need not read the head again for every few tokens.
  constexpr int64_t kFewestLogitRows = 32;
  const StepLimits limits = step_limits(options, device);
  return {.plan = {limits.tokens, options.kernels},
          .max_logit_rows = std::clamp(kFewestLogitRows, limits.draws(), limits.tokens),
          .draft_tokens = limits.draft_tokens,
          .activations = parse_activations(options.activations),
          .fuse = options.fuse};
}

ExecutorOptions executor_options(const EngineOptions& options, const DeviceDescription& device,
                                 const Model& model) {
  ExecutorOptions result = executor_options(options, device);
  const bool wants_drafter = options.speculative_config && options.speculative_config->drafter;
  require(wants_drafter == model.program.drafter.has_value(), "the model was opened ",
          wants_drafter ? "without" : "with", " a drafter, but speculative_config names ",
          wants_drafter ? "one" : "none");
  const KvFormat plain = device.backend == Backend::kReference ? KvFormat::kFloat32 : KvFormat::kBFloat16;
  const bool fp8 = model.asks_for_fp8_kv_cache || model.has_latent_cache;
  result.kv_format = parse_kv_format(options.kv_cache_dtype).value_or(fp8 ? KvFormat::kFp8E4m3 : plain);
  require(!model.has_latent_cache || result.kv_format == KvFormat::kFp8E4m3 ||
              result.kv_format == KvFormat::kBFloat16,
          "kv_cache_dtype ", name_of(result.kv_format), " is not supported for ", model.architecture,
          ", whose cache is fp8_e4m3, as it was trained, or bf16");
  result.max_context = std::min(options.max_model_len.value_or(model.max_positions), kLongestRequest);
  result.offload.layers = options.offload_experts ? 1 : 0;
  // Such a cache is rounded by default, so this is the only way to ask the reference for none at all.
  if (model.has_latent_cache && result.kv_format == KvFormat::kBFloat16) result.kv_format = plain;
  if (model.kv_scale_fault && has_tensor_scale(result.kv_format)) {
    fail(*model.kv_scale_fault, "; the ", name_of(result.kv_format),
         " KV cache needs those scales, but kv_cache_dtype bf16 and mxfp8 do not");
  }
  return result;
}

ProgramPlan plan_program(const Model& model, const EngineOptions& options, const DeviceDescription& device) {
  return Executor(model.program, device, executor_options(options, device, model)).plan();
}

}  // namespace nybble
