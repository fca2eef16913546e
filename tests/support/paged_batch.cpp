#include "tests/support/paged_batch.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <span>

namespace nybble::test {

PagedBatch::PagedBatch(std::vector<SequenceRun> runs, bool keep_prefixes) : runs_(std::move(runs)) {
  for (const SequenceRun& run : runs_) {
    page_table_stride_ = std::max(page_table_stride_, ceil_div(run.cached + run.tokens, kPageTokens) + 1);
  }
  std::vector<int64_t> used_entries;
  for (int32_t sequence = 0; sequence < std::ssize(runs_); ++sequence) {
    const auto [cached, tokens] = runs_[sequence];
    run_starts_.push_back(run_starts_.back() + tokens);
    token_sequences_.insert(token_sequences_.end(), tokens, sequence);
    for (int32_t position = cached; position < cached + tokens; ++position) positions_.push_back(position);
    for (int page = keep_prefixes ? 0 : cached / kPageTokens; page * kPageTokens < cached + tokens; ++page) {
      used_entries.push_back(int64_t{sequence} * page_table_stride_ + page);
    }
  }
  std::ranges::shuffle(used_entries, std::mt19937(1));
  page_table_.assign(runs_.size() * page_table_stride_, 0);
  pages_ = 1;
  for (const int64_t entry : used_entries) page_table_[entry] = pages_++;
}

std::string PagedBatch::describe() const {
  std::string text = concat(runs_.size(), " sequence(s) of cached+new tokens");
  for (size_t index = 0; index < std::min<size_t>(runs_.size(), 8); ++index) {
    text += concat(" ", runs_[index].cached, "+", runs_[index].tokens);
  }
  return text;
}

RaggedBatch PagedBatch::upload(Rig& rig, int32_t short_runs) const {
  RaggedBatch batch{.sequences = static_cast<int32_t>(runs_.size()),
                    .run_starts = rig.input("run_starts", run_starts_),
                    .token_sequences = rig.input("token_sequences", token_sequences_),
                    .positions = rig.input("positions", positions_),
                    .page_table = rig.input("page_table", page_table_),
                    .page_table_stride = page_table_stride_,
                    .short_runs = short_runs,
                    .short_tokens = run_starts_[short_runs]};
  for (const SequenceRun& run : std::span(runs_).subspan(short_runs)) {
    batch.longest_prompt = std::max(batch.longest_prompt, run.tokens);
    batch.longest_prompt_context = std::max(batch.longest_prompt_context, run.cached);
  }
  return batch;
}

int64_t PagedBatch::cache_row(const HeadShape& heads, int sequence, int position, int kv_head) const {
  const int64_t page = page_table_[int64_t{sequence} * page_table_stride_ + position / kPageTokens];
  return (page * heads.kv_heads + kv_head) * kPageTokens + position % kPageTokens;
}

std::vector<int64_t> PagedBatch::step_rows(const HeadShape& heads) const {
  std::vector<int64_t> rows;
  for (int64_t token = 0; token < tokens(); ++token) {
    for (int head = 0; head < heads.kv_heads; ++head) {
      rows.push_back(cache_row(heads, token_sequences_[token], positions_[token], head));
    }
  }
  return rows;
}

HostMatrix PagedBatch::random_cache(const HeadShape& heads, uint64_t seed) const {
  HostMatrix random = random_matrix(cache_rows(heads), heads.dimension, seed);
  HostMatrix cache(random.rows, random.columns, NAN);
  for (int sequence = 0; sequence < std::ssize(runs_); ++sequence) {
    for (int position = 0; position < runs_[sequence].cached + runs_[sequence].tokens; ++position) {
      for (int head = 0; head < heads.kv_heads; ++head) {
        const int64_t row = cache_row(heads, sequence, position, head);
        std::ranges::copy(random.row(row), cache.row(row).begin());
      }
    }
  }
  return cache;
}

}  // namespace nybble::test
