// What the device works out between a step's draws and a drafter's passes, so that it need not wait for the
// host.
#pragma once

#include <string>

#include "nybble/ops/sample.h"

namespace nybble {

// A run that draws: its last token, or its last token and the draft that the step verifies.
struct DrawnRun {
  int32_t first_row = 0;  // of the step: the one that gives the first draw
  int32_t position = 0;   // of that row
  int32_t first_draw = 0;
  int32_t draft_tokens = 0;
  int32_t sequence = 0;   // its row of the step's page tables
  float temperature = 0;  // 0 if the request is greedy
  uint64_t seed = 0;      // of the whole request
};

// Counts the drafted tokens that equal the draws before them. From that it describes the next draft of each
// of the first `drafting` runs: pass 0 takes the last row that stands, and each later pass has one token for
// each run, a position further on.
//
// The passes read their batches early (see RaggedBatch), so a copy or a graph's start must come in between.
struct AcceptOp {
  static constexpr std::string_view kName = "accept";

  struct Arguments {
    int32_t count = 0;
    const DrawnRun* runs = nullptr;      // [count]
    const int32_t* token_ids = nullptr;  // the step's, as EmbeddingOp takes them
    int32_t* draws = nullptr;
    // For timing alone. If it is not negative, the draws are changed so that this many drafted tokens pass.
    int32_t forced = -1;

    int32_t drafting = 0;
    int32_t passes = 0;
    int32_t pass_stride = 0;
    int32_t* last_rows = nullptr;     // [drafting], written
    int32_t* positions = nullptr;     // [passes, pass_stride], written
    SamplingRow* sampling = nullptr;  // likewise. A draft gets the noise that the model's own draw will have

    // The first `pages` entries of each run's row are copied to a row of its own, in each table.
    int32_t tables = 0;
    int32_t pages = 0;
    int64_t row_stride = 0;
    const int32_t* page_tables = nullptr;
    int64_t table_stride = 0;
    int32_t* pass_page_tables = nullptr;  // [tables, pass_stride, row_stride]

    [[nodiscard]] int64_t tokens() const { return count; }

    // All but the pages of one run.
    NYBBLE_HOST_DEVICE void settle(int32_t index) const {
      const DrawnRun run = runs[index];
      const int32_t accepted = forced < 0 ? count_accepted(run) : force_acceptance(run);
      if (index >= drafting) return;
      last_rows[index] = run.first_row + accepted;
      for (int32_t pass = 0; pass < passes; ++pass) {
        const int32_t position = run.position + accepted + pass;
        positions[pass * pass_stride + index] = position;
        sampling[pass * pass_stride + index] = {.temperature = run.temperature,
                                                .seed = random_bits(run.seed, position + 2)};
      }
    }

    NYBBLE_HOST_DEVICE void copy_page(int32_t index, int64_t table, int32_t page) const {
      pass_page_tables[(table * pass_stride + index) * row_stride + page] =
          page_tables[table * table_stride + runs[index].sequence * row_stride + page];
    }

   private:
    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t drafted(const DrawnRun& run, int32_t place) const {
      const int32_t id = token_ids[run.first_row + 1 + place];
      return usable_token(id < 0 ? draws[~id] : id);
    }

    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t count_accepted(const DrawnRun& run) const {
      int32_t place = 0;
      while (place < run.draft_tokens && draws[run.first_draw + place] == drafted(run, place)) ++place;
      return place;
    }

    [[nodiscard]] NYBBLE_HOST_DEVICE int32_t force_acceptance(const DrawnRun& run) const {
      int32_t* own = draws + run.first_draw;
      int32_t place = 0;
      for (; place < run.draft_tokens && place < forced; ++place) own[place] = drafted(run, place);
      if (place < run.draft_tokens && own[place] == drafted(run, place))
        own[place] += own[place] > 0 ? -1 : 1;
      return place;
    }
  };

  [[nodiscard]] static int64_t bytes(int64_t tokens) { return tokens * int64_t{sizeof(DrawnRun)}; }
  [[nodiscard]] static std::string describe() { return "drafted tokens"; }
  static void validate(const Arguments& arguments, const DeviceDescription& device);
  bool operator==(const AcceptOp&) const = default;
};

// output[t] = input[rows[t]]
struct GatherOp {
  static constexpr std::string_view kName = "gather";

  int64_t width = 0;

  struct Arguments {
    MatrixView input;
    const int32_t* rows = nullptr;  // [tokens]; null means the first of them, in order
    MatrixView output;              // [tokens, width], in the input's dtype and apart from it

    [[nodiscard]] int64_t tokens() const { return output.rows; }
    [[nodiscard]] NYBBLE_HOST_DEVICE int64_t row_of(int64_t token) const {
      return rows == nullptr ? token : rows[token];
    }
  };

  [[nodiscard]] int64_t bytes(int64_t tokens) const { return 2 * tokens * width * size_of(DType::kFloat32); }
  [[nodiscard]] std::string describe() const;
  void validate(const Arguments& arguments, const DeviceDescription& device) const;
  bool operator==(const GatherOp&) const = default;
};

}  // namespace nybble
