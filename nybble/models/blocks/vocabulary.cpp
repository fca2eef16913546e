// From token ids to the residual stream, and from it to logits.
#include <algorithm>

#include "nybble/models/blocks/blocks.h"
#include "nybble/models/blocks/cuts.h"
#include "nybble/ops/embedding.h"
#include "nybble/program/products.h"
#include "nybble/program/sum_over_ranks.h"

namespace nybble {
namespace {

constexpr int64_t kTokensAtOnce = 16;  // a GPU's strip of rows

}  // namespace

Value embed(const Scope& module, const DecoderSettings& decoder, int copies, Precision precision) {
  WeightSource& source = module.source();
  const std::string& head = decoder.names.head;
  // Savers that drop one of two tied tensors do not agree on which.
  const bool under_head = decoder.tied_head && !source.stores(module.name()) && source.stores(head);
  const WeightMatrix matrix = source.matrix(under_head ? head : module.name(), decoder.vocabulary,
                                            decoder.hidden, MatrixRole::kEmbedding);
  const WeightId table = module.add({WeightKind::kEmbedding, {{matrix}}, {module.name()}});
  return look_up(module.program(), table, decoder.embedding_multiplier, copies, precision);
}

Value look_up(Program& program, WeightId table, float multiplier, int copies, Precision precision) {
  const Value output = program.add_value(copies * program[table].stack.matrices.front().columns, precision);
  program.body.emplace_back(
      "embedding", Call<EmbeddingOp>{[=](const Target& target) {
                                       return EmbeddingOp{target.shape(table), multiplier, copies};
                                     },
                                     [=](const EmbeddingOp&, Frame& frame) {
                                       return EmbeddingOp::Arguments{frame.step().token_ids,
                                                                     frame.weight(table), frame.write(output),
                                                                     frame.step().draws};
                                     }});
  return output;
}

void project_logits(const Scope& module, Value input, const DecoderSettings& decoder) {
  Program& program = module.program();
  Weight head{.kind = WeightKind::kHead, .modules = {module.name()}};
  if (decoder.tied_head) {
    const auto embedding = std::ranges::find(program.weights, WeightKind::kEmbedding, &Weight::kind);
    const WeightMatrix& table = embedding->stack.matrices.front();
    const std::optional<WeightMatrix> stored = module.source().untied_head(table);
    head.stack.matrices = {stored.value_or(table)};
    // Every rank has the whole embedding, and only a part of the head.
    if (!stored && module.shard().ranks == 1)
      head.tied_to = WeightId{static_cast<size_t>(embedding - program.weights.begin())};
  } else {
    head.stack.matrices = {
        module.source().matrix(module.name(), decoder.vocabulary, decoder.hidden, MatrixRole::kHead)};
  }
  project_logits(module, input, keep_own_tokens(module, module.add(std::move(head))), decoder.vocabulary);
}

WeightId keep_own_tokens(const Scope& module, WeightId head) {
  const int64_t vocabulary = module.program()[head].stack.matrices.front().rows;
  return keep_rows(module, head, {own_share(module, "tokens", vocabulary, kTokensAtOnce)});
}

void project_logits(const Scope& scope, Value input, WeightId head, int64_t vocabulary) {
  Program& program = scope.program();
  const Shard& shard = scope.shard();
  const Slice own = shard.share_of(vocabulary, kTokensAtOnce);
  program.logits = program.add_value(vocabulary, Precision::kFloat32, Height::kLogitRows);
  program.head.push_back(product("head", input, head, program.logits.slice(own.first, own.count)));
  if (shard.ranks > 1) program.head.push_back(sum_over_ranks(program, program.logits, own, shard.ranks));
}

}  // namespace nybble
