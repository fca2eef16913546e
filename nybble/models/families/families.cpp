#include "nybble/models/families/families.h"

#include <array>

#include "nybble/core/comma_separated.h"

namespace nybble {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  Blueprint (*read)(const Json& config);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3_moe},
    {"gpt_oss", "GptOssForCausalLM", read_gpt_oss},
    {"granitemoe", "GraniteMoeForCausalLM", read_granite_moe},
    {"qwen3", "Qwen3ForCausalLM", read_qwen3},
    {"llama", "LlamaForCausalLM", read_llama},
});

const Family& find_family(const Json& name, std::string_view Family::*field) {
  for (const Family& family : kFamilies) {
    if (name.text() == family.*field) return family;
  }
  name.refuse_unsupported(comma_separated(kFamilies, field));
}

}  // namespace

Blueprint read_family(const Json& config) {
  const std::vector<Json> architectures = config["architectures"].one_or_several();
  const Json model_type = config["model_type"];
  const Family& family = architectures.empty() ? find_family(model_type, &Family::model_type)
                                               : find_family(architectures.front(), &Family::architecture);
  if (model_type.text_or(family.model_type) != family.model_type) {
    model_type.refuse("is ", model_type.show(), ", which does not go with ", family.architecture);
  }
  Blueprint blueprint = family.read(config);
  blueprint.model.architecture = family.architecture;
  return blueprint;
}

}  // namespace nybble
