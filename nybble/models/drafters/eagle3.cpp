// EAGLE-3: one Llama layer in a checkpoint of its own, which reads several of the model's residuals.
#include <array>
#include <cstring>

#include "nybble/checkpoint/stored_weights.h"
#include "nybble/models/drafters/drafters.h"
#include "nybble/models/drafters/eagle3_config.h"
#include "nybble/models/drafters/parts.h"
#include "nybble/program/products.h"

namespace nybble {
namespace {

constexpr auto kRespellings = std::to_array<Respelling>({{".model.", "."},
                                                         {".midlayer.", ".layers.0."},
                                                         {".aux_norm_low.", ".fc_norm.0."},
                                                         {".aux_norm_mid.", ".fc_norm.1."},
                                                         {".aux_norm_high.", ".fc_norm.2."}});

// The model's residuals side by side.
Value gather_states(Trunk& trunk, const Scope& head, const Eagle3Settings& settings) {
  Program& program = head.program();
  const int64_t hidden = trunk.decoder->hidden;
  const int64_t count = std::ssize(settings.boundaries);
  const float epsilon = settings.decoder.norm_epsilon;
  const auto join_each = [&](const std::vector<Value>& states, bool normed) {
    const Value all = program.add_value(count * hidden);
    std::vector<JoinPart> parts;
    for (int64_t index = 0; index < count; ++index) {
      parts.push_back({states[index], std::nullopt, all.slice(index * hidden, hidden)});
      if (normed) parts.back().norm = (head / "fc_norm" / index).norm(hidden);
    }
    join(program, parts, epsilon);
    return all;
  };

  std::vector<Value> states;
  for (const int64_t boundary : settings.boundaries) {
    if (boundary == std::ssize(trunk.boundaries)) {  // the model's head adds up only the rows that it needs
      trunk.last.read(trunk.final_norm);
      trunk.boundaries.push_back(trunk.last.sum());
    }
    states.push_back(trunk.boundaries[boundary]);
  }
  const bool norms_each = settings.fc_norm.value_or(head.source().stores("fc_norm.0"));
  if (!settings.norm_before_fc.value_or(head.source().stores("input_norm")))
    return join_each(states, norms_each);

  const Value raw = join_each(states, false);
  const Value normed = program.add_value(raw.columns);
  join(program, {{raw, (head / "input_norm").norm(raw.columns), normed}}, epsilon);
  for (int64_t index = 0; index < count; ++index) states[index] = normed.slice(index * hidden, hidden);
  return norms_each ? join_each(states, true) : normed;
}

// The state of a first draft. Later ones skip fc.
Value take_in(Trunk& trunk, const Scope& head, const Eagle3Settings& settings) {
  Program& program = head.program();
  // That of the state which the head gives itself.
  const Precision precision = settings.norm_output ? Precision::kActivation : Precision::kFloat32;
  const Value state = program.add_value(settings.decoder.hidden, precision);
  if (settings.boundaries.empty()) {
    join(program, {{trunk.last.read(trunk.final_norm), std::nullopt, state}}, settings.decoder.norm_epsilon);
    return state;
  }
  const Value states = gather_states(trunk, head, settings);
  const WeightId fc = head.projections(WeightKind::kMlp, {"fc"}, state.columns, states.columns,
                                       MatrixRole::kReadsResidual, settings.fc_bias);
  program.body.push_back(product("fc", states, fc, state));
  return state;
}

bool same_bytes(const WeightMatrix& one, const WeightMatrix& other) {
  return one.format == other.format && one.columns == other.columns && one.values != nullptr &&
         other.values != nullptr && std::memcmp(one.values, other.values, one.rows * one.row_stride) == 0;
}

// Many heads hold a copy of the model's, which is most of their size.
WeightId embedding_of(const Scope& module, const DecoderSettings& decoder) {
  const WeightId shared = model_weight(module.program(), WeightKind::kEmbedding);
  const WeightMatrix& table = module.program()[shared].stack.matrices.front();
  if (!module.source().stores(module.name()) && table.columns == decoder.hidden) return shared;
  const WeightMatrix own =
      module.source().matrix(module.name(), decoder.vocabulary, decoder.hidden, MatrixRole::kEmbedding);
  return same_bytes(own, table) ? shared : module.add({WeightKind::kEmbedding, {{own}}, {module.name()}});
}

WeightId head_of(const Scope& root, const Eagle3Settings& settings, int64_t target_hidden) {
  const DecoderSettings& decoder = settings.decoder;
  const int64_t rows = settings.draft_vocabulary.value_or(decoder.vocabulary);
  if (rows == decoder.vocabulary && decoder.hidden == target_hidden && !root.source().stores("lm_head"))
    return borrow_head(root.program());
  return keep_own_tokens(root / "lm_head", root.projections(WeightKind::kHead, {"lm_head"}, rows,
                                                            decoder.hidden, MatrixRole::kHead));
}

// d2t holds how far each of the head's tokens is from its place in the model's vocabulary.
std::vector<int32_t> read_token_ids(const DrafterRequest& request, int64_t count, int64_t vocabulary) {
  if (count == vocabulary) return {};
  std::vector<int32_t> ids(count);
  if (request.generate_weights) {
    for (int64_t index = 0; index < count; ++index)
      ids[index] = static_cast<int32_t>(index * vocabulary / count);
    return ids;
  }
  TensorStore store(request.options.location);
  ids = take_indices(store, "d2t", {count}, vocabulary);
  std::vector<bool> seen(vocabulary);
  for (int32_t index = 0; index < count; ++index) {
    const int32_t id = ids[index] += index;
    require(id < vocabulary, store.where("d2t"), " takes entry ", index, " to token ", id,
            ", but the model has ", vocabulary, "; it must hold offsets, not ids");
    require(!seen[id], store.where("d2t"), " takes two entries to token ", id);
    seen[id] = true;
  }
  return ids;
}

// Gives the state for the next draft.
Value record_pass(const Scope& root, Value state, const Eagle3Settings& settings, int64_t target_hidden) {
  Program& program = root.program();
  const DecoderSettings& decoder = settings.decoder;
  const int64_t hidden = decoder.hidden;
  const Scope layer = root / "layers" / 0;
  const Value embedded = look_up(program, embedding_of(root / "embed_tokens", decoder));
  const Value both = program.add_value(2 * hidden);
  const VectorId hidden_norm = (layer / "hidden_norm").norm(hidden);
  const Value start = program.add_value(hidden, Precision::kFloat32);
  join(program,
       {{embedded, (layer / "input_layernorm").norm(hidden), both.slice(0, hidden)},
        {state, hidden_norm, both.slice(hidden, hidden)},
        {state, settings.norm_before_residual ? std::optional(hidden_norm) : std::nullopt, start}},
       decoder.norm_epsilon);

  AttentionSettings attention = decoder.attention;
  attention.output_width = hidden;
  PlainResidual residual(start, decoder);
  residual.add(attend(layer / "self_attn", both, attention));
  residual.add(gated_mlp(layer / "mlp", residual.read(layer / "post_attention_layernorm"), settings.mlp));
  const Value normed = residual.finish(root / "norm");
  project_logits(root, normed, head_of(root, settings, target_hidden),
                 settings.draft_vocabulary.value_or(decoder.vocabulary));
  return settings.norm_output ? normed : residual.sum();
}

ConfigFiles read_head_configs(const DrafterRequest& request, const DecoderSettings& target,
                              bool has_experts) {
  const std::string& folder = request.options.location;
  if (folder.empty()) {
    require(request.generate_weights,
            "the speculative method eagle3 needs a \"model\": the folder or Hugging Face id of a head");
    return {.model = typical_eagle3_config(target, has_experts)};
  }
  std::error_code ignored;
  require(std::filesystem::is_directory(folder, ignored), "there is no folder '", folder,
          "' to read an EAGLE-3 head from");
  return ConfigFiles::read(folder);
}

}  // namespace

void record_eagle3(Trunk trunk) {
  Model& model = trunk.root.model();
  Program& program = model.program;
  DrafterRequest& request = start_drafter(model);
  DecoderSettings target = *trunk.decoder;
  target.layers = model.layers;
  const ConfigFiles files = read_head_configs(request, target, program.has(WeightKind::kExperts));
  const Eagle3Settings settings = read_eagle3(files.model, target, model.warnings);

  request.source = request.generate_weights
                       ? generated_source(1, QuantizationScheme(files), files.plain_format())
                       : stored_source(request.options.location, QuantizationScheme(files));
  request.source->locate_decoder(
      {.modules = {""}, .unused_prefixes = {"d2t", "t2d", "verifier_"}, .respellings = kRespellings});
  const std::function<WeightSource&()> source = [&]() -> WeightSource& { return *request.source; };
  const Scope head(model, source);

  DrafterProgram drafter;
  drafter.intake = program.record_apart([&] { drafter.state = take_in(trunk, head, settings); }).body;
  drafter.pass = program.record_apart(
      [&] { drafter.next_state = record_pass(head, drafter.state, settings, target.hidden); });
  drafter.token_ids = read_token_ids(request, drafter.pass.logits.columns, target.vocabulary);
  program.drafter = std::move(drafter);
}

}  // namespace nybble
