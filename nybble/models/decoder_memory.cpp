#include "nybble/models/decoder_memory.h"

namespace nybble {
namespace {

// The one list of buffers, used both to size the arena and to divide it. `take` maps bytes to an address.
template <class Take>
StepBuffers lay_out(const ActivationShape& shape, Take take) {
  const auto matrix = [&](DType dtype, int64_t rows, int64_t columns) {
    const int64_t row_bytes = round_up(columns * size_of(dtype), 16);
    return MatrixView{take(rows * row_bytes), dtype, rows, columns, row_bytes / size_of(dtype)};
  };
  const int64_t query_width = shape.heads.query_width();
  return {.residual = matrix(DType::kFloat32, shape.tokens, shape.hidden),
          .next_residual = matrix(DType::kFloat32, shape.tokens, shape.hidden),
          .normed = matrix(shape.dtype, shape.tokens, shape.hidden),
          .qkv = matrix(shape.dtype, shape.tokens, query_width + 2 * shape.heads.kv_width()),
          .attended = matrix(shape.dtype, shape.tokens, query_width),
          .update = matrix(shape.dtype, shape.tokens, shape.hidden),
          .mlp_hidden = matrix(shape.dtype, shape.tokens, shape.mlp_width),
          .router_logits = matrix(DType::kFloat32, shape.tokens, shape.experts),
          .logits = matrix(DType::kFloat32, shape.logit_rows, shape.vocabulary),
          .context = {.workspace = take(shape.workspace_bytes), .workspace_bytes = shape.workspace_bytes}};
}

// Of one layer's keys, or of its values.
int64_t tensor_bytes(const KvCacheShape& shape, int64_t pages) {
  return pages * KvLayout(shape.format, shape.heads).page_bytes();
}

}  // namespace

int64_t StepBuffers::arena_bytes(const ActivationShape& shape) {
  int64_t total = 0;
  lay_out(shape, [&](int64_t bytes) -> std::byte* {
    total += Arena::footprint(bytes);
    return nullptr;
  });
  return total;
}

StepBuffers StepBuffers::take(Arena& arena, const ActivationShape& shape) {
  StepBuffers activations = lay_out(shape, [&](int64_t bytes) { return arena.take(bytes); });
  activations.context.device = &arena.device().description();
  activations.context.stream = arena.device().stream();
  return activations;
}

StepBuffers StepBuffers::first(int64_t tokens) const {
  require(tokens <= residual.rows, "the decoder was planned for at most ", residual.rows,
          " tokens a step, not ", tokens);
  StepBuffers step = *this;
  for (MatrixView* view : {&step.residual, &step.next_residual, &step.normed, &step.qkv, &step.attended,
                           &step.update, &step.mlp_hidden, &step.router_logits}) {
    view->rows = tokens;
  }
  return step;
}

KvCache::KvCache(Device& device, const KvCacheShape& shape, int64_t pages)
    : arena_(device, 2 * shape.layers * Arena::footprint(tensor_bytes(shape, pages)), "the KV cache") {
  const int64_t bytes = tensor_bytes(shape, pages);
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    layers_.push_back({.keys = arena_.take(bytes), .values = arena_.take(bytes)});
  }
}

}  // namespace nybble
