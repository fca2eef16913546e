#pragma once

#include <string>
#include <vector>

#include "nybble/models/decoder.h"
#include "nybble/models/outline/outline.h"

namespace nybble {

struct UnplannedPart {
  std::string_view role;
  std::string_view operation;
  std::string problem;
  std::string reason;

  bool operator==(const UnplannedPart&) const = default;
};

struct OutlinePlan {
  // Its bytes count every part, planned or not, as stored. It has none for activations or the KV cache.
  DecoderPlan planned;
  std::vector<UnplannedPart> unplanned;
};

// A part that no kernel takes is listed as unplanned, unless an option applies to it: then it is refused.
OutlinePlan plan_outline(const Outline& outline, const DeviceDescription& device,
                         const DecoderOptions& options);

}  // namespace nybble
