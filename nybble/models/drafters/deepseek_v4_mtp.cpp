// DeepSeek-V4's multi-token prediction block: a layer with a window alone, between two sets of four streams.
#include "nybble/models/drafters/drafters.h"
#include "nybble/models/drafters/parts.h"
#include "nybble/models/families/deepseek_v4.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

// Stream i is e_proj(enorm(embedding)) + h_proj(hnorm(the state's stream i)).
Value combine_inputs(const Scope& block, Value state, const DecoderSettings& decoder) {
  Program& program = block.program();
  const int64_t hidden = decoder.hidden;
  const auto stream = [&](Value streams, int index) { return streams.slice(index * hidden, hidden); };
  const auto projection = [&](std::string_view name) {
    return block.projections(WeightKind::kMlp, {name}, hidden, hidden, MatrixRole::kReadsResidual);
  };

  const Value embedded = look_up(program, model_weight(program, WeightKind::kEmbedding));
  std::vector<JoinPart> norms{{embedded, (block / "enorm").norm(hidden), program.add_value(hidden)}};
  const VectorId state_norm = (block / "hnorm").norm(hidden);
  for (int index = 0; index < kMhcStreams; ++index)
    norms.push_back({stream(state, index), state_norm, program.add_value(hidden)});
  join(program, norms, decoder.norm_epsilon);

  const Value from_token = program.add_value(hidden);
  program.body.push_back(product("fc", norms[0].output, projection("e_proj"), from_token));
  const WeightId state_projection = projection("h_proj");
  const Value streams = program.add_value(state.columns);
  std::vector<JoinPart> sums;
  for (int index = 0; index < kMhcStreams; ++index) {
    sums.push_back({program.add_value(hidden), std::nullopt, stream(streams, index), from_token});
    program.body.push_back(product("fc", norms[1 + index].output, state_projection, sums.back().input));
  }
  join(program, sums, decoder.norm_epsilon);
  return streams;
}

void refuse_other_heads(const Json& config, const Scope& block) {
  constexpr std::string_view kDspark =
      " belongs to DSpark, the drafter of DeepSeek-V4-Flash-0731, which has the tensor names of an MTP head "
      "but is not one. nybble does not run it; use the speculative method ngram";
  const Json size = config["dspark_block_size"];
  require(size.is_unset(), size.where(), kDspark);
  const std::string projection = (block / "main_proj").name();
  require(!block.source().stores(projection), projection, kDspark);
  const Json layers = config["num_nextn_predict_layers"];
  if (layers.integer_or(1, 0, kMaxLayers) > 1) layers.refuse_unsupported("an MTP head of one layer");
}

}  // namespace

void record_deepseek_v4_mtp(const Scope& root, const Json& config, const DeepseekV4& family, Value streams) {
  const Scope block = root / "mtp" / 0;
  refuse_other_heads(config, block);
  require_stored_mtp(block / "e_proj", start_drafter(root.model()));

  Program& program = root.program();
  DrafterProgram drafter{.state = streams};
  drafter.pass = program.record_apart([&] {
    MhcResidual residual(combine_inputs(block, streams, family.decoder), family.mixing);
    family.record_layer(block, residual);
    drafter.next_state = residual.streams();
    project_logits(block, residual.finish(block / "hc_head", block / "norm"), borrow_head(program),
                   family.decoder.vocabulary);
  });
  program.drafter = std::move(drafter);
}

}  // namespace nybble
