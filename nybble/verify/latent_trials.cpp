// The problems and arguments of DeepSeek-V4's attention.
#include <numeric>

#include "nybble/verify/problems.h"
#include "nybble/verify/trial_arguments.h"

namespace nybble::verify {
namespace {

// The first token completes an entry at any ratio, and sees more entries than it may choose.
constexpr int32_t kFirstPosition = 255;
constexpr int kHeads = 16;
constexpr int kTopK = 20;

LatentShape shape_of(int ratio, KvFormat format) {
  return {512, 64, 128, ratio, ratio == kIndexedRatio ? 128 : 0, format};
}

int32_t context_of(const Trial& trial, int32_t first_position = kFirstPosition) {
  return first_position + static_cast<int32_t>(trial.tokens());
}

const float* frequencies(const LatentShape& shape, Trial& trial) {
  return trial.floats(shape.rotated / 2, 0.1F);
}

// Rows of one kind for one sequence, whose pages are in reverse order.
template <class Stored>
class RowsOf {
 public:
  // It has a row for each `ratio` tokens.
  RowsOf(Trial& trial, Stored stored, int ratio = 1, int32_t first_position = kFirstPosition)
      : trial_(&trial),
        stored_(stored),
        page_rows_(ratio == 1 ? kPageTokens : kCompressedPageTokens / ratio),
        pages_(ceil_div(context_of(trial, first_position), page_rows_ * ratio)),
        bytes_(static_cast<size_t>(pages_) * page_rows_ * stored.bytes()) {}

  // Row `index` has values up to magnitude(index).
  template <class Magnitude>
  PagedRows random(Magnitude magnitude) {
    std::vector<float> values(stored_.dimension);
    for (int index = 0; index < pages_ * page_rows_; ++index) {
      for (size_t column = 0; column < values.size(); ++column)
        values[column] = magnitude(index) * (2 * random_unit(index + page_rows_ * 1000, column) - 1);
      const size_t place = (pages_ - 1 - index / page_rows_) * page_rows_ + index % page_rows_;
      stored_.encode(values, &bytes_[place * stored_.bytes()]);
    }
    return view(trial_->store(bytes_));
  }
  PagedRows random() {
    return random([](int) { return 2.0F; });
  }

  // Zeroed, and compared as the numbers that they stand for.
  PagedRows output() {
    return view(trial_->output_bytes(std::ssize(bytes_), [stored = stored_](std::span<uint8_t> bytes) {
      std::vector<float> values(bytes.size() / stored.bytes() * stored.dimension);
      for (size_t row = 0; row < bytes.size() / stored.bytes(); ++row)
        stored.decode(&bytes[row * stored.bytes()],
                      std::span(values).subspan(row * stored.dimension, stored.dimension));
      return values;
    }));
  }

  PagedRows view(void* pages) {
    std::vector<int32_t> table(pages_);
    std::iota(table.rbegin(), table.rend(), 0);
    return {static_cast<std::byte*>(pages), trial_->store(table), pages_};
  }

 private:
  Trial* trial_;
  Stored stored_;
  int page_rows_;
  int32_t pages_;
  std::vector<uint8_t> bytes_;
};

PagedRows pending_rows(const LatentShape& shape, Trial& trial) {
  const MatrixView rows =
      trial.random(DType::kFloat32, round_up(context_of(trial), kPageTokens), shape.pending_width());
  trial.compare(rows, rows.columns);
  return RowsOf(trial, shape.row()).view(rows.data);
}

LatentStoreOp::Compressor compressor(const LatentShape& shape, int size, Trial& trial) {
  return {trial.floats(int64_t{shape.ratio} * shape.compressor_width(size)), trial.floats(size)};
}

MatrixView as_chosen(int32_t* entries, int64_t tokens, int top_k = kTopK) {
  return MatrixView::dense(entries, DType::kFloat32, tokens, top_k);
}

}  // namespace

template <>
std::vector<Problem<LatentStoreOp>> problems() {
  return {{{shape_of(kIndexedRatio, KvFormat::kFp8E4m3)}},
          {{shape_of(kIndexedRatio, KvFormat::kBFloat16)}},
          {{shape_of(128, KvFormat::kFp8E4m3)}}};
}

template <>
std::vector<Problem<SelectEntriesOp>> problems() {
  constexpr int kContext = 1 << 15;
  constexpr int kMany = 120;
  return {{{shape_of(kIndexedRatio, KvFormat::kFp8E4m3), kHeads, kMany, kContext}},
          {{shape_of(kIndexedRatio, KvFormat::kBFloat16), kHeads, kTopK, kContext}}};
}

template <>
std::vector<Problem<LatentAttentionOp>> problems() {
  return {{{shape_of(kIndexedRatio, KvFormat::kFp8E4m3), kHeads, kTopK}},
          {{shape_of(128, KvFormat::kBFloat16), kHeads}}};
}

LatentStoreOp::Arguments arguments(const LatentStoreOp& op, Trial& trial) {
  const LatentShape& shape = op.shape;
  LatentStoreOp::Arguments result{
      .latent = trial.random(DType::kFloat32, trial.tokens(), shape.dimension),
      .compressor_inputs = trial.random(DType::kFloat32, trial.tokens(), shape.pending_width()),
      .frequencies = frequencies(shape, trial),
      .norm = trial.floats(shape.dimension),
      .entries = compressor(shape, shape.dimension, trial),
      .batch = trial.one_run(kFirstPosition),
      .cache = {RowsOf(trial, shape.row()).output(), pending_rows(shape, trial),
                RowsOf(trial, shape.row(), shape.ratio).output()}};
  if (shape.indexed()) {
    result.index_keys = compressor(shape, shape.index_dimension, trial);
    result.cache.index_keys = RowsOf(trial, shape.index_row(), shape.ratio).output();
  }
  return result;
}

// Back ends round rotated queries differently, which would swap near ties. So queries that will be quantised
// are not turned, and for the others top_k keys stand out.
SelectEntriesOp::Arguments arguments(const SelectEntriesOp& op, Trial& trial) {
  const LatentShape& shape = op.shape;
  // A GPU shares even these few entries among blocks, and those of one token among so many that it merges
  // twice.
  const int32_t first_position = trial.tokens() == 1 ? 16383 : 575;
  const int spacing = shape.visible_entries(first_position) / op.top_k;
  const auto magnitude = [&](int entry) {
    return !is_quantized(shape.format) && entry % spacing == 1 && entry < spacing * op.top_k ? 64.0F : 1.0F;
  };
  std::vector<float> weights(trial.tokens() * op.heads);
  for (size_t index = 0; index < weights.size(); ++index)
    weights[index] = random_unit(1, index) - (is_quantized(shape.format) ? 0.3F : 0);
  return {trial.activations(int64_t{op.heads} * shape.index_dimension),
          MatrixView::dense(trial.store(weights), DType::kFloat32, trial.tokens(), op.heads),
          trial.floats(shape.rotated / 2, is_quantized(shape.format) ? 0 : 0.1F),
          trial.one_run(first_position),
          {.index_keys = RowsOf(trial, shape.index_row(), shape.ratio, first_position).random(magnitude)},
          as_chosen(trial.output_integers<int32_t>(trial.tokens() * op.top_k), trial.tokens(), op.top_k)};
}

LatentAttentionOp::Arguments arguments(const LatentAttentionOp& op, Trial& trial) {
  const LatentShape& shape = op.shape;
  std::vector<int32_t> chosen(trial.tokens() * kTopK);
  for (int index = 0; index < std::ssize(chosen); ++index)
    chosen[index] = index % kTopK * 3 + index / kTopK % 3;
  const int64_t width = int64_t{op.heads} * shape.dimension;
  return {trial.activations(width),
          frequencies(shape, trial),
          trial.floats(op.heads, 4),
          trial.one_run(kFirstPosition),
          {.window = RowsOf(trial, shape.row()).random(),
           .entries = RowsOf(trial, shape.row(), shape.ratio).random()},
          as_chosen(trial.store(chosen), trial.tokens()),
          trial.output(trial.activation_dtype(), width)};
}

}  // namespace nybble::verify
