// Braced lists are evaluated in order, so every device sees the same calls to the trial.
#include "nybble/verify/trial_arguments.h"

#include <cmath>
#include <numeric>

namespace nybble::verify {
namespace {

using enum DType;

// Tokens that the cache already holds. They fill several pages, and end inside one.
constexpr int32_t kEarlierTokens = 75;

// Each is below `bound`.
const int32_t* indices(Trial& trial, int64_t count, int64_t bound) {
  std::vector<int32_t> values(count);
  for (int64_t index = 0; index < count; ++index)
    values[index] = static_cast<int32_t>(random_bits(0, index) % bound);
  return trial.store(values);
}

// Every token chooses expert 1, by a margin that leaves its other choices their weight, and none chooses 2.
MatrixView crowded_logits(Trial& trial, int64_t experts) {
  std::vector<float> logits(trial.tokens() * experts);
  for (int64_t index = 0; index < std::ssize(logits); ++index) {
    const int64_t expert = index % experts;
    logits[index] = 2 * random_unit(0, index) + (expert == 1 ? 2.0F : expert == 2 ? -2.0F : 0.0F);
  }
  return MatrixView::dense(trial.store(logits), kFloat32, trial.tokens(), experts);
}

RouterInput router_input(const MoeOp& op, Trial& trial) {
  RouterInput router{trial.tokens() >= kCrowdedTokens
                         ? crowded_logits(trial, op.router_experts())
                         : trial.random(kFloat32, trial.tokens(), op.router_experts())};
  if (op.gates_shared) router.shared_logits = trial.random(kFloat32, trial.tokens(), 1);
  if (op.routes_by_token) {
    constexpr int64_t kVocabulary = 50;
    router.by_token = {indices(trial, kVocabulary * op.top_k, op.router_experts()),
                       indices(trial, trial.tokens(), kVocabulary)};
  }
  return router;
}

int32_t pages(const Trial& trial, int32_t earlier_tokens = kEarlierTokens) {
  return static_cast<int32_t>(ceil_div(earlier_tokens + trial.tokens(), kPageTokens));
}

// One sequence, whose pages are in reverse order.
RaggedBatch batch(Trial& trial, int32_t earlier_tokens = kEarlierTokens) {
  std::vector<int32_t> page_table(pages(trial, earlier_tokens));
  std::iota(page_table.rbegin(), page_table.rend(), 0);
  RaggedBatch run = trial.one_run(earlier_tokens);
  run.page_table = trial.store(page_table);
  run.page_table_stride = pages(trial, earlier_tokens);
  run.longest_prompt_context = earlier_tokens;
  return run;
}

// A sequence for each token. They share all pages but the one that they write.
RaggedBatch decoding_batch(Trial& trial) {
  constexpr int32_t kSharedPages = kEarlierTokens / kPageTokens;
  const auto tokens = static_cast<int32_t>(trial.tokens());
  std::vector<int32_t> indices(tokens + 1);
  std::iota(indices.begin(), indices.end(), 0);
  std::vector<int32_t> positions;
  std::vector<int32_t> page_table;
  for (int32_t token = 0; token < tokens; ++token) {
    positions.push_back(kSharedPages * kPageTokens + (kEarlierTokens + token) % kPageTokens);
    for (int32_t page = 0; page < kSharedPages; ++page) page_table.push_back(page);
    page_table.push_back(kSharedPages + token);
  }
  return {tokens,
          trial.store(indices),
          trial.store(indices),
          trial.store(positions),
          trial.store(page_table),
          kSharedPages + 1};
}

KvScales kv_scales(KvFormat format) { return has_tensor_scale(format) ? KvScales{0.03F, 0.7F} : KvScales{}; }

RopeOp::Arguments rope_arguments(const RopeOp& op, Trial& trial, const RaggedBatch& step,
                                 const KvCacheView& cache) {
  const HeadShape& heads = op.heads;
  // Back ends' sines and norms differ in their last bits, which could move a key into the next code and fail
  // a sound kernel. So keys that will be quantised are neither turned nor normalised.
  const bool exact = is_quantized(op.kv_format);
  return {trial.activations(heads.qkv_width()),
          trial.floats(op.pairs(), exact ? 0 : 0.1F),
          trial.floats(heads.dimension),
          exact ? nullptr : trial.floats(heads.dimension),
          step,
          cache};
}

MhcWeights mhc_weights(const MhcShape& shape, int mixes, Trial& trial) {
  const int64_t columns = shape.residual_columns();
  return {trial.floats(mixes * columns, 1 / std::sqrt(static_cast<float>(columns))), trial.floats(3),
          trial.floats(mixes), trial.random(shape.dtype, 1, shape.hidden)};
}

MhcMixing written_mixing(Trial& trial) {
  return {trial.output(kFloat32, kMhcStreams), trial.output(kFloat32, kMhcPairs)};
}

MatrixView streams(const MhcShape& shape, int count, Trial& trial) {
  return trial.random(shape.dtype, trial.tokens(), count * shape.hidden);
}

int64_t count_codes(const BlockScaledShape& shape, const Trial& trial) {
  return trial.tokens() * shape.row_bytes();
}

int64_t count_scales(const BlockScaledShape& shape, const Trial& trial) {
  return shape.scale_rows(trial.tokens()) * shape.scale_columns();
}

BlockScaledView block_scaled(const BlockScaledShape& shape, uint8_t* codes, uint8_t* scales, Trial& trial) {
  constexpr float kGlobalScale = 600;  // suits values below 4
  return {codes, scales, shape.scale_rows(trial.tokens()),
          shape.format == BlockFormat::kNvfp4 ? trial.store(std::vector{kGlobalScale}) : nullptr};
}

// Random bytes with only the bits of `mask`, plus `base`.
uint8_t* random_bytes(Trial& trial, int64_t count, uint8_t mask, uint8_t base) {
  std::vector<uint8_t> bytes(count);
  for (int64_t index = 0; index < count; ++index) bytes[index] = base + (random_bits(mask, index) & mask);
  return trial.store(bytes);
}

}  // namespace

EmbeddingOp::Arguments arguments(const EmbeddingOp& op, Trial& trial) {
  return {indices(trial, trial.tokens(), op.table.rows), trial.weight(op.table, false),
          trial.output(op.copies == 1 ? kFloat32 : trial.activation_dtype(), op.copies * op.table.columns)};
}

AddNormOp::Arguments arguments(const AddNormOp& op, Trial& trial) {
  const MatrixView residual = trial.random(kFloat32, trial.tokens(), op.hidden);
  trial.compare(residual, op.hidden);
  return {residual, trial.activations(op.hidden), trial.floats(op.hidden),
          trial.output(trial.activation_dtype(), op.hidden)};
}

JoinOp::Arguments arguments(const JoinOp& op, Trial& trial) {
  JoinOp::Arguments all;
  for (int part = 0; part < op.parts; ++part) {
    all.parts[part] = {
        part == 0 ? trial.random(kFloat32, trial.tokens(), op.width) : trial.activations(op.width),
        part == 2 ? trial.activations(op.width) : MatrixView{}, part < 2 ? trial.floats(op.width) : nullptr,
        trial.output(part == 1 ? kFloat32 : trial.activation_dtype(), op.width)};
  }
  return all;
}

LinearOp::Arguments arguments(const LinearOp& op, Trial& trial) {
  AddNormOp::Arguments norm{};
  if (op.norm) {
    norm = arguments(*op.norm, trial);
    norm.sum = trial.output(kFloat32, op.norm->hidden);
  }
  return {op.norm ? norm.output : trial.activations(op.input_columns()), trial.weight(op.weight, true),
          trial.output(trial.activation_dtype(), op.weight.outputs()), norm};
}

RopeOp::Arguments arguments(const RopeOp& op, Trial& trial) {
  const RopeOp::Arguments all =
      rope_arguments(op, trial, batch(trial),
                     {trial.output_cache(op.kv_format, op.heads, pages(trial)),
                      trial.output_cache(op.kv_format, op.heads, pages(trial)), kv_scales(op.kv_format)});
  trial.compare(all.qkv, op.heads.first_key_column());
  return all;
}

AttentionOp::Arguments arguments(const AttentionOp& op, Trial& trial) {
  const int64_t width = op.heads.first_key_column();
  const KvScales scales = kv_scales(op.kv_format);
  const bool decodes = op.rope && op.longest_run == 1;
  // A long window starts full.
  const RaggedBatch step =
      decodes ? decoding_batch(trial) : batch(trial, std::max(kEarlierTokens, op.window));
  const int32_t used_pages = step.page_table_stride + step.sequences - 1;
  const KvCacheView cache{trial.random_cache(op.kv_format, op.heads, used_pages, scales.keys),
                          trial.random_cache(op.kv_format, op.heads, used_pages, scales.values), scales};
  const RopeOp::Arguments rope = op.rope ? rope_arguments(*op.rope, trial, step, cache) : RopeOp::Arguments{};
  return {.queries = op.rope ? rope.qkv.slice_columns(0, width) : trial.activations(width),
          .sinks = op.window > 0 ? trial.floats(op.heads.query_heads) : nullptr,  // as in gpt-oss
          .batch = step,
          .cache = cache,
          .output = trial.output(trial.activation_dtype(), op.heads.query_width()),
          .rope = rope};
}

DeltaRuleOp::Arguments arguments(const DeltaRuleOp& op, Trial& trial) {
  const DeltaHeads& heads = op.heads;
  const auto tokens = static_cast<int32_t>(trial.tokens());
  // Given enough tokens, there are two short runs. Both replay, and the second has a draft. The first run
  // starts from another slot than its own.
  constexpr int32_t kSlots = 3;
  std::vector<int32_t> run_starts = {0};
  std::vector<SlotRow> uses = {{.source = 2}};
  if (op.takes_short_runs && tokens > op.saved_tokens) {
    run_starts.push_back(tokens - op.saved_tokens);
    uses = {{.slot = 1, .replayed_tokens = 1, .source = 2},
            {.replayed_tokens = op.saved_tokens, .has_draft = 1}};
  }
  run_starts.push_back(tokens);
  const auto sequences = static_cast<int32_t>(uses.size());
  const SlotRow* rows = trial.store(uses);
  const auto slots = [&](const MatrixView& blocks) {
    trial.compare(blocks, blocks.columns);
    return SlotView{static_cast<std::byte*>(blocks.data), blocks.row_stride * size_of(blocks.dtype), rows};
  };
  const std::vector<float> slow_rates(heads.value_heads, 0.02F);  // or the state would not matter
  return {trial.activations(round_up(heads.projected_width(), 8)).slice_columns(0, heads.projected_width()),
          trial.floats(int64_t{heads.channels()} * kConvolutionTaps, 0.5F),
          trial.store(slow_rates),
          trial.floats(heads.value_heads),
          trial.floats(heads.value_dimension),
          {.sequences = sequences,
           .run_starts = trial.store(run_starts),
           .short_runs = op.takes_short_runs ? sequences : 0,
           .short_tokens = op.takes_short_runs ? tokens : 0},
          slots(trial.random(kFloat32, kSlots, int64_t{heads.value_heads} * op.head_state_size(), 0.1F)),
          slots(trial.activations(kSlots, int64_t{heads.value_heads} * op.head_history_size())),
          trial.output(trial.activation_dtype(), heads.value_width()),
          op.takes_short_runs};
}

MoeOp::Arguments arguments(const MoeOp& op, Trial& trial) {
  // MXFP4 and FP8 weights may be multiplied in FP8, whose sums keep about 14 bits on Hopper. If they were
  // rounded, an activation could tip to the next E4M3 value and fail a sound kernel.
  const bool coarse = op.gate_up.format == WeightFormat::kMxfp4 || op.gate_up.format == WeightFormat::kFp8;
  MoeOp::Arguments all{coarse ? trial.coarse_activations(op.hidden()) : trial.activations(op.hidden()),
                       router_input(op, trial), trial.weight(op.gate_up, true), trial.weight(op.down, true),
                       trial.output(trial.activation_dtype(), op.hidden())};
  if (op.adds_shared_output) all.shared_output = trial.activations(op.hidden());
  return all;
}

// The cache starts full, of this layer's experts and another's, some of which were used at the same time.
// A problem of several layers fetches ahead.
FetchExpertsOp::Arguments arguments(const FetchExpertsOp& op, Trial& trial) {
  constexpr int64_t kFirstName = 100;
  std::vector<CachedExpert> contents(op.places);
  for (int64_t place = 0; place < op.places; ++place)
    contents[place] = {kFirstName - 3 + 2 * place, 2 + place * 5 % 4};
  FetchExpertsOp::Arguments all{.router = router_input(op.layer, trial),
                                .first_name = kFirstName,
                                .share = op.layer.top_k,
                                .contents = trial.store(contents),
                                .traffic = trial.store(std::vector{ExpertTraffic{.calls = 9}}),
                                .expert_map = trial.output_integers<int32_t>(op.layer.router_experts()),
                                .ahead = op.layers > 1};
  for (size_t part = 0; const int64_t bytes : {5008, 64, 0, 2512, 0, 48}) {
    uint8_t* places = trial.output_integers<uint8_t>(op.cached_layer().experts() * bytes + 1);
    all.parts[part++] = {reinterpret_cast<std::byte*>(places), bytes};
  }
  std::vector<std::byte> records(op.layer.experts() * all.record_bytes());
  for (size_t index = 0; index < records.size(); ++index)
    records[index] = static_cast<std::byte>(random_bits(0, index));
  all.records = trial.store(records);
  all.shared_record = all.records + op.layer.routed_experts() * all.record_bytes();
  return all;
}

SiluAndMulOp::Arguments arguments(const SiluAndMulOp& op, Trial& trial) {
  return {trial.random(op.dtype, trial.tokens(), 2 * op.columns), trial.output(op.dtype, op.columns)};
}

SampleOp::Arguments arguments(const SampleOp& op, Trial& trial) {
  // One top-k is below the number of chunks that a GPU cuts the row into, and one is above.
  const std::vector<SamplingRow> settings = {
      {1, 10, 0.9F}, {0}, {0.7F}, {1, 0, 0.5F}, {.temperature = 1, .min_p = 0.1F}, {2, 40}};
  std::vector<SamplingRow> rows(trial.tokens());
  for (size_t row = 0; row < rows.size(); ++row) {
    rows[row] = settings[row % settings.size()];
    rows[row].seed = row;
  }
  return {trial.random(kFloat32, trial.tokens(), op.vocabulary, 3), trial.store(rows),
          trial.output_integers<int32_t>(trial.tokens())};
}

// Tokens are 0 or 1, so that drafts fail at every place.
AcceptOp::Arguments arguments(const AcceptOp& /*op*/, Trial& trial) {
  constexpr int32_t kRunTokens = 4;
  constexpr int32_t kPasses = 3;
  constexpr int32_t kPages = 300;
  const auto count = static_cast<int32_t>(trial.tokens());
  const auto random_integers = [&](int32_t size, uint64_t seed, uint64_t limit) {
    std::vector<int32_t> values(size);
    for (int32_t index = 0; index < size; ++index)
      values[index] = static_cast<int32_t>(random_bits(seed, index) % limit);
    return trial.store(values);
  };
  std::vector<DrawnRun> runs(count);
  for (int32_t run = 0; run < count; ++run)
    runs[run] = {run * kRunTokens, 7 * run, run * kRunTokens, kRunTokens - 1, count - 1 - run};
  return {.count = count,
          .runs = trial.store(runs),
          .token_ids = random_integers(count * kRunTokens, 1, 2),
          .draws = random_integers(count * kRunTokens, 2, 2),
          .drafting = count,
          .passes = kPasses,
          .pass_stride = count,
          .last_rows = trial.output_integers<int32_t>(count),
          .positions = trial.output_integers<int32_t>(trial.tokens() * kPasses),
          .sampling = trial.store(std::vector<SamplingRow>(trial.tokens() * kPasses)),
          .tables = 1,
          .pages = kPages,
          .row_stride = kPages,
          .page_tables = random_integers(count * kPages, 3, 1000),
          .pass_page_tables = trial.output_integers<int32_t>(trial.tokens() * kPages)};
}

GatherOp::Arguments arguments(const GatherOp& op, Trial& trial) {
  std::vector<int32_t> rows(trial.tokens());
  std::iota(rows.rbegin(), rows.rend(), 1);
  return {trial.activations(trial.tokens() + 1, op.width), trial.store(rows),
          trial.output(trial.activation_dtype(), op.width)};
}

MhcPreOp::Arguments arguments(const MhcPreOp& op, Trial& trial) {
  return {streams(op.shape, kMhcStreams, trial), mhc_weights(op.shape, kMhcMixes, trial),
          written_mixing(trial), trial.output(op.shape.dtype, op.shape.hidden)};
}

MhcPostOp::Arguments arguments(const MhcPostOp& op, Trial& trial) {
  return {streams(op.shape, 1, trial),
          streams(op.shape, kMhcStreams, trial),
          {trial.random(kFloat32, trial.tokens(), kMhcStreams),
           trial.random(kFloat32, trial.tokens(), kMhcPairs)},
          trial.output(op.shape.dtype, op.shape.residual_columns())};
}

MhcPostPreOp::Arguments arguments(const MhcPostPreOp& op, Trial& trial) {
  return {arguments(MhcPostOp{op.shape}, trial), mhc_weights(op.shape, kMhcMixes, trial),
          written_mixing(trial), trial.output(op.shape.dtype, op.shape.hidden)};
}

MhcHeadOp::Arguments arguments(const MhcHeadOp& op, Trial& trial) {
  return {streams(op.shape, kMhcStreams, trial), mhc_weights(op.shape, kMhcStreams, trial),
          trial.output(op.shape.dtype, op.shape.hidden), indices(trial, trial.tokens(), trial.tokens())};
}

MhcSinkhornOp::Arguments arguments(const MhcSinkhornOp& /*op*/, Trial& trial) {
  return {trial.random(kFloat32, trial.tokens(), kMhcMixes), trial.floats(3), trial.floats(kMhcMixes),
          trial.output(kFloat32, kMhcStreams), written_mixing(trial)};
}

QuantizeOp::Arguments arguments(const QuantizeOp& op, Trial& trial) {
  auto* codes = trial.output_integers<uint8_t>(count_codes(op.shape, trial));
  auto* scales = trial.output_integers<uint8_t>(count_scales(op.shape, trial));
  return {trial.random(op.dtype, trial.tokens(), op.input_columns()),
          block_scaled(op.shape, codes, scales, trial)};
}

DequantizeOp::Arguments arguments(const DequantizeOp& op, Trial& trial) {
  // None of these bytes is NaN as E4M3, and as UE8M0 the scales are a little below 1.
  uint8_t* codes = random_bytes(trial, count_codes(op.shape, trial),
                                op.shape.format == BlockFormat::kMxfp8 ? 0xBF : 0xFF, 0);
  uint8_t* scales = random_bytes(trial, count_scales(op.shape, trial), 0x03, 0x78);
  return {block_scaled(op.shape, codes, scales, trial), trial.output(op.dtype, op.shape.columns)};
}

}  // namespace nybble::verify
