#pragma once

#include <array>

#include "nybble/ops/moe.h"

namespace nybble {

// What one place of a cache of experts holds. Zeros are an empty place.
struct CachedExpert {
  static constexpr int64_t kPassing = 1;  // a `last_use` that is older than any call's

  int64_t name = 0;
  int64_t last_use = 0;
};

// A call uses an expert once, however many of its tokens choose it. One that is fetched ahead is a miss,
// whether or not it is then used.
struct ExpertTraffic {
  int64_t calls = 0;
  int64_t uses = 0;
  int64_t misses = 0;
};

// One of the arrays that packed experts consist of: codes, row factors or biases.
struct ExpertPart {
  std::byte* places = nullptr;  // [places, bytes], and one more for a shared expert
  int64_t bytes = 0;
};

// Copies the experts that a step's tokens choose into a cache, and writes the expert map under which the
// layer finds them there. Layers that are alike share the cache. It holds at least a whole layer, so no step
// is too long for it.
//
// Misses, in the order of their experts, take the places that this call does not use, in the order of
// `last_use` and then of index. A call that uses more than its layer's share of the places only passes
// through: if such calls counted as recent, each layer would evict all that a later one needs.
//
// A call that is `ahead` runs while the layer before still computes, so no token has chosen yet. It takes all
// its experts, as far as there are places that neither layer holds, and writes nothing that the other reads.
struct FetchExpertsOp {
  static constexpr std::string_view kName = "fetch_experts";
  static constexpr size_t kParts = 6;
  static constexpr int64_t kMostWorkspaceBytes = 16 << 10;  // of any kernel

  // A call may be made in two launches with one workspace, so that only the slow one goes on another stream.
  enum class Phase : uint8_t { kBoth, kPlace, kCopy };

  MoeOp layer;  // as it would be with its experts on the device
  int64_t places = 0;
  int64_t layers = 1;  // that share them

  struct Arguments {
    RouterInput router;      // as `layer` takes it
    int64_t first_name = 1;  // of its expert 0; a cache's layers take their names one after another
    int64_t share = 0;       // of the places
    // [routed experts, record bytes] in staging memory. A record is an expert's parts, one after another.
    const std::byte* records = nullptr;
    // In device memory. Every call copies it to the place after the last, where kernels look for it.
    const std::byte* shared_record = nullptr;
    std::array<ExpertPart, kParts> parts = {};
    CachedExpert* contents = nullptr;  // [places]
    ExpertTraffic* traffic = nullptr;
    int32_t* expert_map = nullptr;  // [router experts], written: each one's place, or -1
    bool ahead = false;
    Phase phase = Phase::kBoth;

    [[nodiscard]] int64_t tokens() const { return router.values.rows; }
    [[nodiscard]] int64_t record_bytes() const;
    // Whether a place that holds `name` belongs to the layer before, if layers have so many experts.
    [[nodiscard]] NYBBLE_HOST_DEVICE bool precedes(int64_t name, int64_t experts) const {
      return name > 0 && name < first_name && name >= first_name - experts;
    }
  };

  // The layer as it runs on the cache.
  [[nodiscard]] MoeOp cached_layer() const;
  // Whether a step is so long that it will use nearly every expert, and computes for long enough to matter.
  [[nodiscard]] bool streams(int64_t tokens) const;
  // Under uniform routing. Real routing hits more often.
  [[nodiscard]] double expected_misses(int64_t tokens) const;
  // If every expert misses.
  [[nodiscard]] int64_t bytes(int64_t tokens) const;
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const FetchExpertsOp&) const = default;
};

}  // namespace nybble
