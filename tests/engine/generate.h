#pragma once

#include "nybble/engine/engine.h"

namespace nybble::test {

using Tokens = std::vector<int64_t>;

// Runs the prompts together, and gives each one's whole output.
inline std::vector<RequestOutput> generate_all(Engine& engine, const std::vector<Prompt>& prompts) {
  constexpr std::chrono::minutes kPatience{5};  // only a hang reaches it
  std::vector<RequestOutput> outputs;
  for (const RequestId request : engine.add_requests(prompts)) {
    RequestOutput& whole = outputs.emplace_back(engine.loop().take_output(request, kPatience).value());
    while (!whole.finish_reason) whole.append(engine.loop().take_output(request, kPatience).value());
  }
  return outputs;
}

inline Tokens tokens_of(const RequestOutput& output) { return {output.tokens.begin(), output.tokens.end()}; }

inline Tokens generate(Engine& engine, const Tokens& prompt, const SamplingParameters& parameters) {
  return tokens_of(generate_all(engine, {{prompt, parameters}}).front());
}

}  // namespace nybble::test
