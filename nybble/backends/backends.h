// The one place that knows all the back ends.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "nybble/backends/device.h"
#include "nybble/plan/catalogue.h"

namespace nybble {

// Every kernel of every back end, whether or not it can run here.
const Catalogue& catalogue();

// "cuda", "cpu" or "reference"; or "auto", the first of them that can run on this machine.
std::unique_ptr<Device> open_device(std::string_view name);

// The reason that open_device(name) would throw, if it would.
std::optional<std::string> why_unavailable(std::string_view name);

// What open_device(name) would describe itself as, or a preset's description.
DeviceDescription describe_device(std::string_view name);

// Bytes that `shape` takes in a back end's packed layout.
int64_t packed_bytes(Backend backend, const WeightShape& shape);
// Those are two arrays, one after the other, with these bytes for each expert. Only a GPU has the second.
std::array<int64_t, 2> packed_expert_bytes(Backend backend, WeightShape shape);

}  // namespace nybble
