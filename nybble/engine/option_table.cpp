#include "nybble/engine/option_table.h"

namespace nybble {
namespace {

std::vector<Option> make_table() {
  const std::vector<std::string_view> everywhere = {"llm", "run", "serve", "plan", "bench decode", "eval"};
  return {
      {.name = "device",
       .member = &EngineOptions::device,
       .commands = everywhere,
       .metavar = "auto|cpu|cuda",
       .help = "auto takes the GPU if there is one."},
      {.name = "quantize",
       .member = FormatMember{&ModelOptions::quantize, parse_quantized_format},
       .commands = everywhere,
       .metavar = "nvfp4|mxfp4|fp8",
       .help = "Quantise plain experts and projections as they load."},
      {.name = "quantize_attention",
       .member = FormatMember{&ModelOptions::quantize_attention, parse_resident_format},
       .commands = everywhere,
       .metavar = "nvfp4|mxfp4|fp8|bf16",
       .help = "For attention's projections.  [default: fp8 beside FP4 experts, else as the rest]"},
      {.name = "quantize_head",
       .member = FormatMember{&ModelOptions::quantize_head, parse_quantized_format},
       .commands = everywhere,
       .metavar = "nvfp4|mxfp4|fp8",
       .help = "Quantise the output head too."},
      {.name = "activations",
       .member = &EngineOptions::activations,
       .commands = everywhere,
       .metavar = "auto|bf16|fp8|fp4",
       .help = "What a GPU may round activations to. auto follows the checkpoint, where that is faster."},
      {.name = "kv_cache_dtype",
       .member = &EngineOptions::kv_cache_dtype,
       .commands = everywhere,
       .metavar = "TYPE",
       .help = "bf16, fp8_e4m3, fp8_e5m2, mxfp8, nvfp4 or fp4_mx_block16. "
               "auto is fp8_e4m3 if the model or its checkpoint asks for FP8, and otherwise bf16."},
      {.name = "fuse",
       .member = &EngineOptions::fuse,
       .commands = {"llm", "run", "serve", "plan", "bench decode"},
       .flag = "--no-fuse",
       .help = "Run the norms, q, k, v, RoPE, a dense activation and mHC's halves apart."},
      {.name = "load_format",
       .member = SourceOption{std::string_view("auto")},
       .commands = {"llm", "run", "serve", "bench decode"},
       .metavar = "auto|dummy",
       .help = "dummy generates weights from the config."},
      {.name = "num_hidden_layers",
       .member = CountMember{&ModelOptions::num_hidden_layers},
       .commands = {"plan", "bench decode"},
       .metavar = "N",
       .help = "Take only the model's first N layers."},
      {.name = "tensor_parallel_size",
       .member = CountMember{&ModelOptions::tensor_parallel_size},
       .commands = everywhere,
       .metavar = "N",
       .help = "Split the model among N GPUs, with a process for each."},
      {.name = "enable_expert_parallel",
       .member = SwitchMember{&ModelOptions::enable_expert_parallel},
       .commands = everywhere,
       .help = "Give each of those GPUs whole experts, instead of a part of every one."},
      {.name = "offload_experts",
       .member = &EngineOptions::offload_experts,
       .commands = everywhere,
       .help = "Keep the experts that do not fit in host memory."},
      {.name = "expert_cache_size",
       .member = &EngineOptions::expert_cache_size,
       .range = OptionRange{1},
       .commands = everywhere,
       .metavar = "N",
       .help = "Offload every layer, and cache N experts instead of as many as fit."},
      {.name = "max_model_len",  // its range depends on the model
       .member = &EngineOptions::max_model_len,
       .commands = {"llm", "run", "serve", "plan"},
       .metavar = "N",
       .help = "The most tokens of prompt and output together."},
      {.name = "max_num_seqs",
       .member = &EngineOptions::max_num_seqs,
       .range = OptionRange{1},
       .commands = {"llm", "serve"},
       .serve_default = OptionValue(),
       .metavar = "N",
       .help = "The most sequences in a step. On a GPU 1024, or 256 under 70 GiB."},
      {.name = "max_num_batched_tokens",
       .member = &EngineOptions::max_num_batched_tokens,
       .range = OptionRange{1, 1 << 17},
       .commands = {"llm", "serve"},
       .metavar = "N",
       .help = "The most tokens in a step. On a GPU 8192, or 2048 under 70 GiB."},
      {.name = "gpu_memory_utilization",
       .member = &EngineOptions::gpu_memory_utilization,
       .range = OptionRange{0, 1},
       .commands = everywhere,
       .metavar = "SHARE",
       .help = "How much of the free memory to use."},
      {.name = "enable_prefix_caching",
       .member = &EngineOptions::enable_prefix_caching,
       .commands = {"llm", "serve"},
       .serve_default = true,
       .flag = "--enable-prefix-caching/--no-enable-prefix-caching",
       .help = "Reuse the KV pages of prompts that start alike."},
      {.name = "num_gpu_blocks_override",
       .member = &EngineOptions::num_gpu_blocks_override,
       .range = OptionRange{1},
       .commands = {"serve"},
       .metavar = "N",
       .help = "KV pages of 16 tokens (128 for DeepSeek-V4), instead of as many as fit."},
      {.name = "enforce_eager",
       .member = &EngineOptions::enforce_eager,
       .commands = {"llm", "serve"},
       .help = "Use no CUDA graphs."},
      {.name = "kernels",
       .member = &EngineOptions::kernels,
       .commands = everywhere,
       .flag = "--kernel",
       .metavar = "OP=NAME",
       .help = "Force a kernel. May be repeated."},
      {.name = "speculative_config",
       .member = &EngineOptions::speculative_config,
       .commands = {"llm", "run", "serve", "plan", "bench decode"},
       .metavar = "JSON",
       .help = R"(Draft by mtp, eagle3 or ngram: '{"method": "mtp", "num_speculative_tokens": 2}'.)"},
      {.name = "revision",
       .member = SourceOption{},
       .commands = everywhere,
       .metavar = "NAME",
       .help = "A branch, tag or commit on Hugging Face."},
  };
}

void check_range(std::string_view name, const OptionRange& range, std::optional<int64_t> value) {
  if (!value || (*value >= range.least && *value <= range.most.value_or(*value))) return;
  if (range.most) fail(name, " must be from ", range.least, " to ", *range.most, ", not ", *value);
  fail(name, " must be at least ", range.least, ", not ", *value);
}

void check_range(std::string_view name, const OptionRange& range, double value) {
  require(
      value > static_cast<double>(range.least) && (!range.most || value <= static_cast<double>(*range.most)),
      name, " must be above ", range.least, range.most ? concat(" and at most ", *range.most) : "", ", not ",
      value);
}

}  // namespace

std::span<const Option> option_table() {
  static const std::vector<Option> table = make_table();
  return table;
}

void check_ranges(const EngineOptions& options) {
  for (const Option& option : option_table()) {
    if (!option.range) continue;
    if (const auto* number = std::get_if<double EngineOptions::*>(&option.member)) {
      check_range(option.name, *option.range, options.**number);
    } else if (const auto* integer = std::get_if<int64_t EngineOptions::*>(&option.member)) {
      check_range(option.name, *option.range, std::optional(options.**integer));
    } else {
      check_range(option.name, *option.range,
                  options.*std::get<std::optional<int64_t> EngineOptions::*>(option.member));
    }
  }
}

}  // namespace nybble
