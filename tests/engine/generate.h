#pragma once

#include <map>

#include "nybble/engine/engine.h"

namespace nybble::test {

using Tokens = std::vector<int64_t>;

// Steps until every request has finished.
inline std::map<RequestId, Tokens> drain(Engine& engine) {
  std::map<RequestId, Tokens> outputs;
  while (engine.has_requests()) {
    for (const TokenEvent& event : engine.step()) outputs[event.request].push_back(event.token);
  }
  return outputs;
}

inline Tokens generate(Engine& engine, const Tokens& prompt, const SamplingParameters& parameters) {
  const RequestId request = engine.add_request(prompt, parameters);
  return drain(engine)[request];
}

}  // namespace nybble::test
