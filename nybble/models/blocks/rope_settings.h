#pragma once

#include "nybble/models/blocks/settings.h"

namespace nybble {

// Sets attention's RoPE frequencies and magnitude from `rope_scaling` or `rope_parameters`: plain, linear,
// llama3 or YaRN, on the whole head or its first part. The heads and max_positions must be set; YaRN may
// lengthen the latter.
void read_rope(const Json& config, const FamilyDefaults& defaults, DecoderSettings& decoder);

// One for each pair of `rotated` elements, under the same kinds of `scaling`, for a model that never scales
// cosine and sine.
std::vector<float> read_rope_frequencies(const Json& scaling, double base, int rotated,
                                         int64_t max_positions);

}  // namespace nybble
