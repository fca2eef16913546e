#pragma once

#include <cmath>
#include <string>

#include "nybble/core/device_description.h"
#include "nybble/core/matrix_view.h"
#include "nybble/core/random.h"

namespace nybble {

// Stands in for a token when a row holds NaN or +infinity, or nothing but -infinity.
constexpr int32_t kNoToken = -1;
constexpr int32_t kMostTopLogprobs = 20;

// A failed draw that has been queued as a step's input runs as token 0.
NYBBLE_HOST_DEVICE constexpr int32_t usable_token(int32_t drawn) { return drawn < 0 ? 0 : drawn; }

// How one row of logits becomes a token. min_p, top_k and top_p filter in that order, as in vLLM.
struct SamplingRow {
  float temperature = 0;  // 0 takes the largest logit, and the lowest id among ties
  int32_t top_k = 0;      // keeps the k largest logits and their ties; 0 keeps all, 1 is greedy
  // Keeps each token for which strictly likelier ones hold less than top_p of the remaining mass.
  float top_p = 1;
  uint64_t seed = 0;               // of this one draw
  float min_p = 0;                 // keeps the tokens that are at least this share as likely as the best
  int32_t top_logprobs = -1;       // how many of the likeliest tokens the row's report lists; -1: no report
  int32_t given_token = kNoToken;  // taken instead of a draw, to score a prompt

  [[nodiscard]] NYBBLE_HOST_DEVICE bool greedy() const { return temperature == 0 || top_k == 1; }
  [[nodiscard]] NYBBLE_HOST_DEVICE bool filtered() const {
    return !greedy() && (top_k > 0 || top_p < 1 || min_p > 0);
  }
  [[nodiscard]] NYBBLE_HOST_DEVICE float least_of_min_p(float largest) const {
    return min_p > 0 ? largest + temperature * std::log(min_p) : -INFINITY;
  }

  // The kept token with the largest logit / temperature + noise is an exact draw from the softmax (the
  // Gumbel-max trick). It needs no running sum, so back ends agree whatever order they visit tokens in.
  [[nodiscard]] NYBBLE_HOST_DEVICE float noise(int32_t token) const {
    return -std::log(-std::log(random_unit(seed, token)));
  }
};

// A token whose logit a request changes: by a bias, or because it has occurred.
struct AdjustedToken {
  int32_t token = kNoToken;
  int32_t outputs = -1;  // how often it was generated; 0 if it is only in the prompt, and -1 if in neither
  float bias = 0;
  float original = 0;  // scratch, for putting the logit back

  NYBBLE_HOST_DEVICE void count_output() { outputs = outputs < 0 ? 1 : outputs + 1; }
  NYBBLE_HOST_DEVICE void restore(float* logits) const {
    if (token != kNoToken) logits[token] = original;
  }
};

struct Penalties {
  float repetition = 1;  // on tokens of the prompt and the output; the other two are on the output alone
  float presence = 0;
  float frequency = 0;

  [[nodiscard]] bool any() const { return repetition != 1 || presence != 0 || frequency != 0; }
  NYBBLE_HOST_DEVICE void adjust(float* logits, AdjustedToken& entry) const {
    if (entry.token == kNoToken) return;
    entry.original = logits[entry.token];
    float logit = entry.original + entry.bias;
    if (entry.outputs >= 0) logit = logit > 0 ? logit / repetition : logit * repetition;
    if (entry.outputs > 0) logit -= presence + frequency * static_cast<float>(entry.outputs);
    logits[entry.token] = logit;
  }
};

// The tokens that a grammar allows: a bit each, from the lowest bit of the first word.
struct TokenMask {
  const uint32_t* words = nullptr;  // null allows all

  NYBBLE_HOST_DEVICE static constexpr int64_t words_for(int64_t vocabulary) { return (vocabulary + 31) / 32; }
  [[nodiscard]] NYBBLE_HOST_DEVICE bool allows(int32_t token) const {
    return words == nullptr || ((words[token >> 5] >> (token & 31)) & 1) != 0;
  }
  // A subtraction, so that a mask hides no logit that is not finite.
  [[nodiscard]] NYBBLE_HOST_DEVICE float apply(int32_t token, float logit) const {
    return allows(token) ? logit : logit - INFINITY;
  }
};

// One row's share of SampleOp::Arguments::adjusted_tokens. Its tokens are distinct.
struct AdjustmentRow {
  Penalties penalties = {};
  int32_t first = 0;
  int32_t count = 0;
  // If not negative, token_ids[latest_draw], as it stands before the launch, is one more output, which the
  // host has not seen yet. The row's last entry must then be a default one, to hold it if no other does.
  int32_t latest_draw = -1;
  int32_t mask = -1;  // if not negative, the row draws only what this one of the masks allows
};

// Log-probabilities under the model's own distribution: before bias, penalties, masks, temperature and
// filters.
struct LogprobReport {
  float logprob = 0;  // of the row's token
  // The likeliest first, and the lowest id first among ties. Entries past the vocabulary are not written.
  int32_t top_tokens[kMostTopLogprobs] = {};
  float top_logprobs[kMostTopLogprobs] = {};
};

struct SampleOp {
  static constexpr std::string_view kName = "sample";

  int64_t vocabulary = 0;

  struct Arguments {
    MatrixView logits;  // [tokens, vocabulary], float32; adjusted ones are put back afterwards
    const SamplingRow* rows = nullptr;           // [tokens]
    int32_t* token_ids = nullptr;                // [tokens], written
    const AdjustmentRow* adjustments = nullptr;  // [tokens], or null
    AdjustedToken* adjusted_tokens = nullptr;    // which the launch may change
    LogprobReport* reports = nullptr;  // [tokens], or null; written where a row asks and has a token
    const uint32_t* masks = nullptr;   // [any, TokenMask::words_for(vocabulary)], or null; needs adjustments
    // [vocabulary] the token that each logit stands for, or null. It picks the noise, and is what is written.
    // It is for drafts, which have no adjustments, reports or given tokens.
    const int32_t* ids = nullptr;

    [[nodiscard]] int64_t tokens() const { return logits.rows; }
    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t id_of(int32_t index) const {
      return ids == nullptr || index == kNoToken ? index : ids[index];
    }
    [[nodiscard]] NYBBLE_HOST_DEVICE TokenMask mask_of(int64_t row) const {
      if (masks == nullptr || adjustments[row].mask < 0) return {};
      return {masks + adjustments[row].mask * TokenMask::words_for(logits.columns)};
    }
  };

  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const SampleOp&) const = default;
};

}  // namespace nybble
