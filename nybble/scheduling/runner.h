#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "nybble/ops/sample.h"
#include "nybble/state/sequence_state.h"

namespace nybble {

// In tokens. A larger step takes longer than launching its kernels one by one, which is then hidden behind
// the step before.
constexpr int64_t kLargestGraph = 256;

// The most that one step holds.
struct StepLimits {
  int64_t tokens = 0;
  int64_t sequences = 0;     // never more than shared_tokens()
  int64_t draft_tokens = 0;  // of each sequence
  // A step may be longer than this only for a sequence that runs alone, and so delays no other that runs.
  int64_t most_shared_tokens = std::numeric_limits<int64_t>::max();

  [[nodiscard]] int64_t shared_tokens() const { return std::min(tokens, most_shared_tokens); }
  // With more sequences than this, whole drafts would not fit a graph, and none are made.
  [[nodiscard]] int64_t drafting_sequences() const {
    return std::min(sequences, std::min(tokens, kLargestGraph) / (1 + draft_tokens));
  }
  [[nodiscard]] int64_t draws() const {
    return std::max(sequences, drafting_sequences() * (1 + draft_tokens));
  }
  // The most tokens, and so draws, of the runs in a step that verifies drafts of the model's own drafter.
  [[nodiscard]] int64_t verified_tokens() const { return std::min(draws(), kLargestGraph); }
  // What that leaves for each of so many sequences.
  [[nodiscard]] int64_t longest_draft(int64_t running) const {
    return std::clamp<int64_t>(verified_tokens() / running - 1, 0, draft_tokens);
  }
  // The most runs that it drafts for at once.
  [[nodiscard]] int64_t drafter_rows() const { return std::min(sequences, verified_tokens() / 2); }
  // Its drafts lie after a step's draws, as [draft_tokens, drafter_rows()].
  [[nodiscard]] int32_t draft_index(int64_t row, int64_t place) const {
    return static_cast<int32_t>(draws() + place * drafter_rows() + row);
  }
  // Of all its runs together. Prompts that would want more are so short that they lose little without.
  [[nodiscard]] int64_t cuts() const { return std::min<int64_t>(tokens, 128); }
};

// Tokens of a prompt whose log-probabilities are wanted.
struct PromptScoring {
  int64_t first_row = 0;                 // of the run
  std::span<const int32_t> tokens = {};  // each follows one row
  int32_t top_logprobs = 0;
};

// What the model's own drafter does with a run, once the step's draws are made. It always takes the run in.
struct DraftOrder {
  int32_t next_token = 0;  // that follows a run with no draw
  // How many it then drafts: 0, or the same for all of a step's runs. The run's tables must reach far enough
  // for all but one of them. Those that draft are the drafter's rows, in the order of the runs.
  int32_t tokens = 0;
  SamplingRow sampling = {};  // with the seed of the whole request
};

// One sequence's share of a step: tokens at consecutive positions. It is a chunk of a prompt, or the token
// that was drawn last and then any draft.
struct SequenceRun {
  // A negative one stands for draws[~token] of the step before, which is still running: either the last
  // alone is a draw, or all but the first are drafts (see StepLimits::draft_index).
  std::span<const int32_t> tokens;
  int64_t first_position = 0;
  std::span<const PageTable> tables;        // one for each of the StateLayout's, as far as the run's end
  std::span<const SamplingRow> draws = {};  // one after each of the last tokens; none amid a prompt
  PromptScoring scoring = {};
  SlotUse slot = {};
  std::optional<DraftOrder> drafting = {};  // for all of a step's runs, or for none

  [[nodiscard]] int64_t end_position() const { return first_position + std::ssize(tokens); }
  [[nodiscard]] int32_t tokens_to_draft() const { return drafting ? drafting->tokens : 0; }
  [[nodiscard]] bool has_draft() const { return draws.size() > 1; }
  // Whether it is too short to be worth a prompt's kernels.
  [[nodiscard]] bool is_short() const { return tokens.size() <= 1 || has_draft(); }
};

class MaskWriter;

// How one draw's logits are changed first.
struct DrawAdjustment {
  Penalties penalties = {};
  std::span<const AdjustedToken> tokens = {};
  // Outputs that `tokens` do not count yet. Negative ones are as in SequenceRun::tokens.
  std::span<const int32_t> uncounted = {};
  std::span<const int32_t> banned = {};  // ascending, and in the vocabulary
  // On the first draw of a run that has a grammar, for all its draws. StepMasks calls it.
  MaskWriter* mask_writer = nullptr;
};

struct SampledTokens {
  std::span<const int32_t> tokens;         // kNoToken where the logits were not finite
  std::span<const LogprobReport> reports;  // one for each token, or none if no row asked
};

// In the order of the runs. It is valid until the next step is sampled.
struct StepResult {
  SampledTokens draws;
  SampledTokens scored;
};

// All that the scheduler knows of a model and its device. A step is forward() and then sample(), which copy
// what they need and do not wait. Between the two, the host may wait for the step before, and see its tokens.
class Runner {
 public:
  virtual ~Runner() = default;

  // Whether it pays to launch a second step before waiting for the first. Never are more than two open.
  [[nodiscard]] virtual bool overlaps() const = 0;
  // Runs the model as far as its logits. Short runs come first.
  virtual void forward(std::span<const SequenceRun> runs) = 0;
  // After a forward() whose runs name drafts, what those turned out to be: element i is draws[draws() + i].
  // It waits for the drafter, which the step follows on the device.
  virtual std::span<const int32_t> drafts() = 0;
  // `adjustments` has one for each of the step's draws, or none at all. Any drafter follows the draws.
  virtual void sample(std::span<const DrawAdjustment> adjustments) = 0;
  // For the oldest open step, which has been sampled. Its drafter may still be running.
  virtual StepResult wait() = 0;
};

}  // namespace nybble
