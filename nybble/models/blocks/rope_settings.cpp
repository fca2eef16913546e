#include "nybble/models/blocks/rope_settings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace nybble {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kLeast = 1e-3;  // of any factor
constexpr double kGreatest = 1e6;

struct Rope {
  Json settings;
  double base = 0;
  int rotated = 0;  // elements of a head
  double original_positions = 0;
  std::vector<double> frequencies = {};

  // `share` of the way from a frequency to that frequency slowed by `factor`.
  void slow(size_t index, double factor, double share) {
    frequencies[index] *= std::lerp(1.0, 1 / factor, std::clamp(share, 0.0, 1.0));
  }
};

void refuse_unknown_settings(const Json& settings, const FamilyDefaults& defaults) {
  constexpr auto kKnown = std::to_array<std::string_view>(
      {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings",
       "partial_rotary_factor", "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast",
       "beta_slow", "mscale", "mscale_all_dim", "truncate"});
  for (const auto& [key, value] : settings.members()) {
    // These share the pairs among time, height and width, and a token of text is at one position in all
    // three.
    if (defaults.partial_rotary_factor && (key == "mrope_section" || key == "mrope_interleaved")) continue;
    if (value && std::find(kKnown.begin(), kKnown.end(), key) == kKnown.end()) value.refuse_unsupported();
  }
}

// A later place overrides an earlier one.
int read_rotated(std::initializer_list<Json> places, const FamilyDefaults& defaults, int dimension) {
  double share = defaults.partial_rotary_factor.value_or(1);
  Json setting = (*places.begin())["partial_rotary_factor"];
  for (const Json& place : places) {
    if (!place["partial_rotary_factor"]) continue;
    setting = place["partial_rotary_factor"];
    share = setting.number(0, 1);
    if (!defaults.partial_rotary_factor && share != 1) setting.refuse_unsupported("rotating the whole head");
  }
  const auto rotated = static_cast<int>(dimension * share);
  if (rotated == 0 || rotated % 2 != 0) {
    setting.refuse("rotates ", rotated, " of a head's ", dimension,
                   " elements, which must be even and positive");
  }
  return rotated;
}

// Slows the pairs that turn only a few times over the original context.
void scale_as_llama3(Rope& rope) {
  const double factor = rope.settings["factor"].number(kLeast, kGreatest);
  const double few_turns = rope.settings["low_freq_factor"].number(kLeast, kGreatest);
  const double many_turns = rope.settings["high_freq_factor"].number(few_turns, kGreatest);
  for (size_t index = 0; index < rope.frequencies.size(); ++index) {
    const double turns = rope.original_positions * rope.frequencies[index] / kTurn;
    rope.slow(index, factor, (many_turns - turns) / std::max(many_turns - few_turns, 1e-9));
  }
}

// Zero means unset, as in transformers.
double yarn_setting(const Json& setting, double fallback) {
  return setting.is_unset() ? fallback : setting.number(kLeast, kGreatest);
}

double yarn_magnitude(const Json& settings, double factor) {
  const auto growth = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
  const double numerator = yarn_setting(settings["mscale"], 0);
  const double denominator = yarn_setting(settings["mscale_all_dim"], 0);
  const bool ratio = numerator != 0 && denominator != 0;
  return settings["attention_factor"].number_or(ratio ? growth(numerator) / growth(denominator) : growth(1),
                                                kLeast, kGreatest);
}

// The same idea as llama3, with a ramp that is linear in the pair's index.
void scale_as_yarn(Rope& rope, DecoderSettings& decoder) {
  const Json& settings = rope.settings;
  const double factor = settings["factor"].number_or(
      static_cast<double>(decoder.max_positions) / rope.original_positions, kLeast, kGreatest);
  const auto pair_that_turns = [&](double turns) {
    return rope.rotated * std::log(rope.original_positions / (turns * kTurn)) / (2 * std::log(rope.base));
  };
  double first = pair_that_turns(yarn_setting(settings["beta_fast"], 32));
  double last = pair_that_turns(yarn_setting(settings["beta_slow"], 1));
  if (!settings["truncate"].is_null() && settings["truncate"].boolean_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, rope.rotated - 1.0);
  const double span = first == last ? 0.001 : last - first;
  for (size_t index = 0; index < rope.frequencies.size(); ++index) {
    rope.slow(index, factor, (static_cast<double>(index) - first) / span);
  }
  decoder.attention.rope_magnitude = static_cast<float>(yarn_magnitude(settings, factor));
  // Model cards tell users to add YaRN for a longer context, without raising max_position_embeddings.
  const auto stretched = static_cast<int64_t>(rope.original_positions * factor);
  decoder.max_positions = std::clamp(stretched, decoder.max_positions, kMaxPositions);
}

Rope read_unscaled(const Json& config, const FamilyDefaults& defaults, const DecoderSettings& decoder) {
  Rope rope{.settings = config[config["rope_scaling"].is_unset() ? "rope_parameters" : "rope_scaling"]};
  if (!rope.settings) rope.settings = Json::parse(defaults.rope_scaling, "default RoPE settings");

  // In both lists, a later place overrides an earlier one.
  rope.base = defaults.rope_base;
  for (const Json& place : {config["rope_parameters"], config, rope.settings}) {
    rope.base = place["rope_theta"].number_or(rope.base, 2, 1e15);
  }
  int64_t original_positions = decoder.max_positions;
  for (const Json& place : {rope.settings, config}) {
    original_positions =
        place["original_max_position_embeddings"].integer_or(original_positions, 1, kMaxPositions);
  }
  rope.original_positions = static_cast<double>(original_positions);

  rope.rotated = read_rotated({config["rope_parameters"], config, rope.settings}, defaults,
                              decoder.attention.heads.dimension);
  return rope;
}

void set_frequencies(Rope rope, const FamilyDefaults& defaults, DecoderSettings& decoder) {
  for (int element = 0; element < rope.rotated; element += 2) {
    rope.frequencies.push_back(std::pow(rope.base, -static_cast<double>(element) / rope.rotated));
  }
  const Json type = rope.settings.either("rope_type", "type");
  const std::string name = type.text_or("default");
  if (name == "linear") {
    const double factor = rope.settings["factor"].number(kLeast, kGreatest);
    for (double& frequency : rope.frequencies) frequency /= factor;
  } else if (name == "llama3") {
    scale_as_llama3(rope);
  } else if (name == "yarn") {
    scale_as_yarn(rope, decoder);
  } else if (name != "default") {
    type.refuse_unsupported("default, linear, llama3 and yarn");
  }
  refuse_unknown_settings(rope.settings, defaults);
  decoder.attention.rope_frequencies.assign(rope.frequencies.begin(), rope.frequencies.end());
}

}  // namespace

void read_rope(const Json& config, const FamilyDefaults& defaults, DecoderSettings& decoder) {
  set_frequencies(read_unscaled(config, defaults, decoder), defaults, decoder);
}

std::vector<float> read_rope_frequencies(const Json& scaling, double base, int rotated,
                                         int64_t max_positions) {
  const Json magnitude = scaling["attention_factor"];
  if (magnitude.number_or(1, kLeast, kGreatest) != 1) magnitude.refuse_unsupported("1");
  const int64_t original =
      scaling["original_max_position_embeddings"].integer_or(max_positions, 1, kMaxPositions);
  DecoderSettings decoder{.max_positions = max_positions};
  set_frequencies({scaling, base, rotated, static_cast<double>(original)}, {}, decoder);
  return decoder.attention.rope_frequencies;
}

}  // namespace nybble
