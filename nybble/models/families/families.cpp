#include "nybble/models/families/families.h"

#include <algorithm>
#include <array>

#include "nybble/core/comma_separated.h"

namespace nybble {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  void (*record)(const Json& config, const Scope& root);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"qwen3_moe", "Qwen3MoeForCausalLM", record_qwen3_moe},
    {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", record_qwen3_5_moe},
    {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", record_qwen3_5_moe},
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", record_qwen3_5},
    {"qwen3_5_text", "Qwen3_5ForCausalLM", record_qwen3_5},
    {"qwen3_next", "Qwen3NextForCausalLM", record_qwen3_next},
    {"deepseek_v4", "DeepseekV4ForCausalLM", record_deepseek_v4},
    {"gpt_oss", "GptOssForCausalLM", record_gpt_oss},
    {"granitemoe", "GraniteMoeForCausalLM", record_granite_moe},
    {"qwen3", "Qwen3ForCausalLM", record_qwen3},
    {"llama", "LlamaForCausalLM", record_llama},
});

// How a config names its family.
struct FamilyName {
  Json name;
  std::string_view Family::*field;

  static FamilyName of(const Json& config) {
    const std::vector<Json> architectures = config["architectures"].one_or_several();
    if (architectures.empty()) return {config["model_type"], &Family::model_type};
    return {architectures.front(), &Family::architecture};
  }

  [[nodiscard]] const Family* find() const {
    const auto* family = std::ranges::find(kFamilies, name.text(), field);
    return family != kFamilies.end() ? family : nullptr;
  }
};

}  // namespace

std::optional<std::string> unknown_architecture(const Json& config) {
  const FamilyName named = FamilyName::of(config);
  return named.find() == nullptr ? std::optional(named.name.text()) : std::nullopt;
}

void record_family(const Json& config, const Scope& root) {
  const FamilyName named = FamilyName::of(config);
  const Family* found = named.find();
  if (found == nullptr) named.name.refuse_unsupported(comma_separated(kFamilies, named.field));
  const Family& family = *found;
  const Json model_type = config["model_type"];
  // Tools that drop a vision tower often rename only one of the two.
  const auto* typed =
      std::ranges::find(kFamilies, model_type.text_or(family.model_type), &Family::model_type);
  if (typed == kFamilies.end() || typed->record != family.record) {
    model_type.refuse("is ", model_type.show(), ", which does not go with ", family.architecture);
  }
  root.model().architecture = family.architecture;
  family.record(config, root);
}

}  // namespace nybble
