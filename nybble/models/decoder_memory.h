// The device memory that a decoder works in, besides its weights.
#pragma once

#include <vector>

#include "nybble/layers/arena.h"
#include "nybble/ops/paged_kv.h"
#include "nybble/plan/kernel.h"

namespace nybble {

struct ActivationShape {
  DType dtype = DType::kFloat32;
  int64_t tokens = 0;
  int64_t logit_rows = 0;
  int64_t hidden = 0;
  HeadShape heads;
  int64_t mlp_width = 0;  // that the widest dense MLP works in
  int64_t experts = 0;    // of the layer with the most
  int64_t vocabulary = 0;
  int64_t workspace_bytes = 0;
};

// Buffers that every layer reuses. Each row starts on a 16-byte boundary.
struct StepBuffers {
  MatrixView residual;       // [tokens, hidden], float32
  MatrixView next_residual;  // where a layer's first norm leaves its sum, and its second finds it
  MatrixView normed;         // [tokens, hidden]
  MatrixView qkv;            // [tokens, query_width + 2 * kv_width]
  MatrixView attended;       // [tokens, query_width]
  MatrixView update;         // [tokens, hidden], which the next norm adds to the residual
  MatrixView mlp_hidden;     // [tokens, mlp_width]
  MatrixView router_logits;  // [tokens, experts], float32
  MatrixView logits;         // [logit_rows, vocabulary], float32
  LaunchContext context;
  std::string_view only_role = {};  // see DecoderInput

  [[nodiscard]] bool runs(std::string_view role) const { return only_role.empty() || role == only_role; }

  static int64_t arena_bytes(const ActivationShape& shape);
  static StepBuffers take(Arena& arena, const ActivationShape& shape);

  // The same buffers, cut to a step of `tokens` tokens. The logits keep all their rows.
  [[nodiscard]] StepBuffers first(int64_t tokens) const;
};

struct KvCacheShape {
  KvFormat format = KvFormat::kBFloat16;
  int64_t layers = 0;
  HeadShape heads;

  [[nodiscard]] int64_t layer_bytes_per_token() const {
    return 2 * KvLayout(format, heads).page_bytes() / kPageTokens;
  }
  [[nodiscard]] int64_t bytes_per_token() const { return layers * layer_bytes_per_token(); }
};

// Every layer's keys and values. A page number means the same page in each layer.
class KvCache {
 public:
  KvCache(Device& device, const KvCacheShape& shape, int64_t pages);

  // Without its scales, which belong to the layer's weights.
  [[nodiscard]] const KvCacheView& layer(size_t index) const { return layers_[index]; }

 private:
  Arena arena_;
  std::vector<KvCacheView> layers_;
};

}  // namespace nybble
