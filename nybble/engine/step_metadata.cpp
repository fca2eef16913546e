#include "nybble/engine/step_metadata.h"

#include <algorithm>
#include <utility>

#include "nybble/program/state_memory.h"

namespace nybble {
namespace {

constexpr int64_t kPageEntryBytes = sizeof(int32_t);

// A token has at most one piece and one wave, and is sampled at most once. That makes nine int32 at most.
int64_t most_array_bytes(StepLimits limits) {
  constexpr int64_t kArrays = 13;
  return (limits.tokens + 1) *
             int64_t{9 * sizeof(int32_t) + sizeof(SlotRow) + sizeof(SamplingRow) + sizeof(DrawnRun)} +
         kArrays * Upload::kAlignment;
}

int64_t most_pieces(const StateLayout& layout, StepLimits limits) {
  return limits.draws() + (layout.slot_bytes() > 0 ? limits.cuts() : 0);
}

}  // namespace

void StepMetadata::Rows::add(int32_t row, const SamplingRow& settings) {
  rows.push_back(row);
  sampling.push_back(settings);
}

LogitRows StepMetadata::Rows::on_device(const int32_t* device_rows,
                                        const SamplingRow* device_sampling) const {
  return {std::ssize(rows), device_rows, device_sampling,
          std::ranges::any_of(sampling, [](const SamplingRow& row) { return row.top_logprobs >= 0; })};
}

StepMetadata::StepMetadata(Device& device, const StateLayout& layout, StepLimits limits,
                           int64_t max_model_len)
    : device_(&device),
      layout_(layout),
      arrays_(device, most_array_bytes(limits)),
      row_entries_(layout.pages_for(max_model_len, layout.tables().size() - 1)),
      table_entries_(most_pieces(layout, limits) * row_entries_),
      page_tables_(
          device.allocate(std::ssize(layout.tables()) * table_entries_ * kPageEntryBytes, "the page tables")),
      page_staging_(device, std::ssize(layout.tables()) * table_entries_ * kPageEntryBytes) {}

StepView StepMetadata::upload(std::span<const SequenceRun> runs) {
  StepView step;
  StepInput& input = step.input;
  cut_into_waves(runs);
  gather_tokens(input);
  gather_logit_rows(runs);
  gather_drafting(runs, step.drafting);
  gather_waves();
  const auto [run_starts, token_ids, token_sequences, positions, slots, next_token_ids, drawn_runs, draw_rows,
              draw_sampling, scored_rows, scored_sampling, wave_run_starts, wave_token_sequences] =
      arrays_.send(run_starts_, token_ids_, token_sequences_, positions_, slots_, next_token_ids_,
                   drawn_runs_, draws_.rows, draws_.sampling, scored_.rows, scored_.sampling,
                   wave_run_starts_, wave_token_sequences_);
  input.tokens = std::ssize(token_ids_);
  input.token_ids = token_ids;
  input.batch.run_starts = run_starts;
  input.batch.token_sequences = token_sequences;
  input.batch.positions = positions;
  input.slots = slots;
  step.draws = draws_.on_device(draw_rows, draw_sampling);
  step.scored = scored_.on_device(scored_rows, scored_sampling);
  if (!next_token_ids_.empty()) step.drafting.next_token_ids = next_token_ids;
  step.drafting.device_runs = drawn_runs;
  upload_page_tables(step);
  locate_waves(wave_run_starts, wave_token_sequences, input);
  return step;
}

void StepMetadata::cut_into_waves(std::span<const SequenceRun> runs) {
  pieces_.clear();
  wave_starts_ = {0};
  for (size_t wave = 0, waves = 1; wave < waves; ++wave) {
    for (int64_t first_token = 0; const SequenceRun& run : runs) {
      const SlotUse& use = run.slot;
      waves = std::max(waves, use.cuts.size() + 1);
      if (wave <= use.cuts.size()) {
        const SlotCut from = wave > 0 ? use.cuts[wave - 1] : SlotCut{run.first_position, use.source};
        const SlotCut to = wave < use.cuts.size() ? use.cuts[wave] : SlotCut{run.end_position(), use.slot};
        pieces_.push_back({&run,
                           from.position,
                           to.position,
                           first_token + from.position - run.first_position,
                           {.slot = place_of_slot(to.slot),
                            .replayed_tokens = wave == 0 ? use.replayed_tokens : 0,
                            .has_draft = run.has_draft() ? 1 : 0,
                            .source = place_of_slot(from.slot)}});
      }
      first_token += std::ssize(run.tokens);
    }
    wave_starts_.push_back(pieces_.size());
  }
}

void StepMetadata::gather_tokens(StepInput& input) {
  for (auto* array : {&token_ids_, &token_sequences_, &positions_, &token_rows_}) array->clear();
  slots_.clear();
  run_starts_ = {0};
  RaggedBatch& batch = input.batch;
  for (const Piece& piece : pieces_) {
    const SequenceRun& run = *piece.run;
    const auto length = static_cast<int32_t>(piece.end_position - piece.first_position);
    token_rows_.resize(std::max(std::ssize(token_rows_), piece.first_token + length));
    for (int32_t index = 0; index < length; ++index) {
      const int64_t position = piece.first_position + index;
      token_rows_[piece.first_token + index] = run_starts_.back() + index;
      token_ids_.push_back(run.tokens[position - run.first_position]);
      positions_.push_back(static_cast<int32_t>(position));
    }
    token_sequences_.insert(token_sequences_.end(), length, batch.sequences);
    if (layout_.slot_bytes() > 0) slots_.push_back(piece.slots);
    run_starts_.push_back(run_starts_.back() + length);

    input.has_drafts |= run.has_draft();
    if (run.is_short() && batch.short_runs == batch.sequences) {
      ++batch.short_runs;
      batch.short_tokens += length;
    } else {
      batch.longest_prompt = std::max(batch.longest_prompt, length);
      batch.longest_prompt_context =
          std::max(batch.longest_prompt_context, static_cast<int32_t>(piece.first_position));
    }
    ++batch.sequences;
  }
}

void StepMetadata::gather_logit_rows(std::span<const SequenceRun> runs) {
  for (Rows* rows : {&draws_, &scored_}) {
    rows->rows.clear();
    rows->sampling.clear();
  }
  for (int64_t start = 0; const SequenceRun& run : runs) {
    for (int64_t index = start + run.scoring.first_row; const int32_t token : run.scoring.tokens)
      scored_.add(token_rows_[index++], {.top_logprobs = run.scoring.top_logprobs, .given_token = token});
    start += std::ssize(run.tokens);
    for (int64_t index = start - std::ssize(run.draws); const SamplingRow& draw : run.draws)
      draws_.add(token_rows_[index++], draw);
  }
}

// Padding has no order, and keeps token 0.
void StepMetadata::gather_drafting(std::span<const SequenceRun> runs, DraftView& view) {
  drawn_runs_.clear();
  next_token_ids_.assign(runs.front().drafting ? token_ids_.size() : 0, 0);
  int32_t draw = 0;
  for (const int32_t* row = token_rows_.data(); const SequenceRun& run : runs) {
    if (!run.drafting) break;
    const DraftOrder& order = *run.drafting;
    const int64_t undrawn = std::ssize(run.tokens) - std::ssize(run.draws);
    for (int64_t next = 1; next <= undrawn; ++next)
      next_token_ids_[*row++] = next < std::ssize(run.tokens) ? run.tokens[next] : order.next_token;
    if (run.draws.empty()) continue;

    const DrawnRun drawn{.first_row = *row,
                         .position = positions_[*row],
                         .first_draw = draw,
                         .draft_tokens = static_cast<int32_t>(run.draws.size() - 1),
                         .sequence = token_sequences_[*row],
                         .temperature = order.sampling.greedy() ? 0 : order.sampling.temperature,
                         .seed = order.sampling.seed};
    drawn_runs_.insert(order.tokens > 0 ? drawn_runs_.begin() + view.rows++ : drawn_runs_.end(), drawn);
    view.passes = std::max(view.passes, order.tokens);
    for (size_t count = run.draws.size(); count > 0; --count) next_token_ids_[*row++] = ~draw++;
  }
  view.runs = drawn_runs_;
}

void StepMetadata::gather_waves() {
  wave_run_starts_.clear();
  wave_token_sequences_.clear();
  if (wave_starts_.size() <= 2) return;
  for (size_t wave = 0; wave + 1 < wave_starts_.size(); ++wave) {
    const size_t first = wave_starts_[wave];
    wave_run_starts_.push_back(0);
    for (size_t piece = first; piece < wave_starts_[wave + 1]; ++piece) {
      wave_run_starts_.push_back(run_starts_[piece + 1] - run_starts_[first]);
      wave_token_sequences_.resize(run_starts_[piece + 1], static_cast<int32_t>(piece - first));
    }
  }
}

// Short runs are never cut, so the first wave has them all.
void StepMetadata::locate_waves(const int32_t* run_starts, const int32_t* token_sequences, StepInput& input) {
  waves_.clear();
  for (size_t wave = 0; !wave_run_starts_.empty() && wave + 1 < wave_starts_.size(); ++wave) {
    const size_t first = wave_starts_[wave];
    const size_t end = wave_starts_[wave + 1];
    const int32_t first_token = run_starts_[first];
    RaggedBatch batch = input.batch;
    batch.sequences = static_cast<int32_t>(end - first);
    batch.run_starts = run_starts + first + wave;
    batch.token_sequences = token_sequences + first_token;
    batch.positions += first_token;
    batch.page_table += first * row_entries_;
    if (wave > 0) batch.short_runs = batch.short_tokens = 0;
    waves_.push_back({first_token, run_starts_[end] - first_token, batch, input.slots + first});
  }
  input.waves = waves_;
}

// Rows that share a copy are sent as wide as the widest, so a long request among short ones starts another.
std::pair<std::span<const StepMetadata::Piece>, int64_t> StepMetadata::rows_of_one_copy(
    std::span<const Piece> pieces, int64_t table) const {
  // The link moves about this much in the time that it takes to start a copy.
  constexpr int64_t kMostPaddingBytes = 256 << 10;
  int64_t rows = 0;
  int64_t widest = 0;
  for (int64_t used = 0; rows < std::ssize(pieces); ++rows) {
    const int64_t width = layout_.pages_for(pieces[rows].reach(), table);
    used += width;
    if (((rows + 1) * std::max(widest, width) - used) * kPageEntryBytes > kMostPaddingBytes) break;
    widest = std::max(widest, width);
  }
  return {pieces.first(rows), widest};
}

// A table is as wide as max_model_len, and only the columns in use are sent.
void StepMetadata::upload_page_tables(StepView& step) {
  StepInput& input = step.input;
  std::span<const Piece> pieces = pieces_;
  while (pieces.back().run->tokens.empty()) pieces = pieces.first(pieces.size() - 1);
  const int64_t longest = std::ranges::max(pieces, {}, &Piece::reach).reach();
  const int64_t tables = std::ssize(layout_.tables());
  const int64_t most_row_bytes = layout_.pages_for(longest, tables - 1) * kPageEntryBytes;
  auto* row = reinterpret_cast<int32_t*>(page_staging_.next(tables * std::ssize(pieces) * most_row_bytes));
  auto* target = reinterpret_cast<int32_t*>(page_tables_.get());
  for (int64_t table = 0; table < tables; ++table) {
    for (int64_t first = 0; first < std::ssize(pieces);) {
      const auto [together, width] = rows_of_one_copy(pieces.subspan(first), table);
      const int64_t row_bytes = width * kPageEntryBytes;
      const int32_t* source = row;
      for (const Piece& piece : together) {
        // No kernel reads behind a window, but none could then leave the cache either.
        std::ranges::transform(
            std::span(piece.run->tables[table]).first(layout_.pages_for(piece.reach(), table)),
            std::exchange(row, row + width), [](int32_t page) { return std::max(page, 0); });
      }
      device_->queue_copy({target + table * table_entries_ + first * row_entries_, source, row_bytes,
                           std::ssize(together), row_entries_ * kPageEntryBytes, row_bytes});
      first += std::ssize(together);
    }
  }
  step.drafting.pages = static_cast<int32_t>(most_row_bytes / kPageEntryBytes);
  input.batch.page_table = target;
  input.batch.page_table_stride = static_cast<int32_t>(row_entries_);
  input.table_stride = table_entries_;
}

}  // namespace nybble
