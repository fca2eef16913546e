// Where the time of one stream's decode step goes.
#pragma once

#include <string>
#include <vector>

#include "nybble/engine/engine.h"

namespace nybble::bench {

// All of a step's operations of one role, such as every layer's "qkv".
struct RoleProfile {
  std::string role;
  int64_t launches = 0;  // on the host, calls
  double microseconds = 0;
  int64_t bytes = 0;  // of weights and state
};

// Times each role by itself, in a graph that leaves the others out. It overwrites the last of the first
// `context` tokens of the KV cache, so the engine must have no request open and no prefix cache. With
// `draft_tokens` the step verifies so many, after one whose draft was all accepted.
std::vector<RoleProfile> profile_step(Engine& engine, int64_t context, int64_t draft_tokens = 0);

// In µs, on the same terms: the whole of one such step as far as its logits, again and again with one token.
double time_repeated_step(Engine& engine, int64_t context);

}  // namespace nybble::bench
