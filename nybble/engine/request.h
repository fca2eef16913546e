#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "nybble/ops/sample.h"

namespace nybble {

using RequestId = int64_t;

// As the caller gives them: the types are wide so that a bad value is refused instead of wrapping round.
struct SamplingParameters {
  std::optional<int64_t> max_tokens = {};  // empty, or more than fits: until max_model_len
  double temperature = 1;                  // 0 is greedy
  int64_t top_k = 0;                       // 0 or -1 keeps all
  double top_p = 1;
  std::optional<uint64_t> seed = {};  // empty draws a fresh one
  std::vector<int64_t> stop_token_ids = {};
  bool ignore_eos = false;  // run past the model's end tokens; stop_token_ids still stop
};

// Refuses the settings that are wrong for any model, which can be done before one loads.
void check_sampling(const SamplingParameters& parameters);

enum class FinishReason : uint8_t {
  kStop,    // the event's token is a stop token
  kLength,  // max_tokens or max_model_len
  kError,   // the logits were not finite, and the event's token is kNoToken
};

std::string_view name_of(FinishReason reason);

struct TokenEvent {
  RequestId request = 0;
  int32_t token = kNoToken;
  std::optional<FinishReason> finish_reason = {};

  // The message for the user if the request failed.
  [[nodiscard]] std::optional<std::string_view> error() const;
  bool operator==(const TokenEvent&) const = default;
};

// A checked request.
struct Request {
  std::vector<int32_t> tokens;  // the prompt, and then the output so far
  int64_t final_length = 0;     // of `tokens`, unless it stops sooner
  SamplingRow sampling = {};    // with the seed of the whole request
  std::vector<int32_t> stop_tokens = {};
};

// What an engine accepts. Its functions refuse anything else, naming the value and the limit.
struct RequestRules {
  int64_t vocabulary = 0;
  int64_t max_model_len = 0;
  std::vector<int32_t> end_tokens = {};

  // A prompt that may fill the whole context, since nothing is generated after it.
  [[nodiscard]] std::vector<int32_t> check_prompt(std::span<const int64_t> token_ids) const;
  [[nodiscard]] Request make_request(std::span<const int64_t> token_ids,
                                     const SamplingParameters& parameters) const;
};

}  // namespace nybble
