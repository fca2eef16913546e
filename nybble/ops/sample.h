#pragma once

#include <cmath>
#include <string>

#include "nybble/core/device_description.h"
#include "nybble/core/matrix_view.h"
#include "nybble/core/random.h"

namespace nybble {

// How one row of logits becomes a token. It lives in device memory, so a captured graph serves any settings.
struct SamplingRow {
  float temperature = 0;  // 0 takes the largest logit, and the lowest id among ties
  int32_t top_k = 0;      // keeps the k largest logits and their ties; 0 keeps all, 1 is greedy
  // Then keeps each token for which strictly likelier ones hold less than top_p of the remaining mass.
  float top_p = 1;
  uint64_t seed = 0;  // of this one draw

  [[nodiscard]] NYBBLE_HOST_DEVICE bool greedy() const { return temperature == 0 || top_k == 1; }
  [[nodiscard]] NYBBLE_HOST_DEVICE bool filtered() const { return !greedy() && (top_k > 0 || top_p < 1); }

  // The kept token with the largest logit / temperature + noise is an exact draw from the softmax (the
  // Gumbel-max trick). It needs no running sum, so back ends agree whatever order they visit tokens in.
  [[nodiscard]] NYBBLE_HOST_DEVICE float noise(int32_t token) const {
    return -std::log(-std::log(random_unit(seed, token)));
  }
};

// Stands in for a token when a row holds NaN or +infinity, or nothing but -infinity.
constexpr int32_t kNoToken = -1;

struct SampleOp {
  static constexpr std::string_view kName = "sample";

  int64_t vocabulary = 0;

  struct Arguments {
    MatrixView logits;                  // [tokens, vocabulary], float32
    const SamplingRow* rows = nullptr;  // [tokens]
    int32_t* token_ids = nullptr;       // [tokens], written

    [[nodiscard]] int64_t tokens() const { return logits.rows; }
  };

  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const SampleOp&) const = default;
};

}  // namespace nybble
