// DeepSeek-V4's attention: store, select and attend.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "nybble/backends/reference/operations.h"
#include "nybble/backends/reference/rows.h"
#include "nybble/core/parallel_for.h"

namespace nybble::reference {
namespace {

using Row = std::vector<double>;

// A negative position turns the other way.
void rotate(Row& row, const LatentShape& shape, const float* frequencies, int position) {
  double* pair = &row[row.size() - shape.rotated];
  for (int index = 0; index < shape.rotated / 2; ++index, pair += 2) {
    const double angle = static_cast<float>(position) * frequencies[index];
    const double first = pair[0];
    pair[0] = first * std::cos(angle) - pair[1] * std::sin(angle);
    pair[1] = pair[1] * std::cos(angle) + first * std::sin(angle);
  }
}

Row hadamard(const Row& row) {
  Row result(row.size());
  for (size_t target = 0; target < row.size(); ++target) {
    for (size_t source = 0; source < row.size(); ++source)
      result[target] += std::popcount(target & source) % 2 == 0 ? row[source] : -row[source];
    result[target] /= std::sqrt(std::ssize(row));
  }
  return result;
}

template <class Stored>
void store(const Stored& stored, const Row& row, uint8_t* bytes) {
  stored.encode(std::vector<float>(row.begin(), row.end()), bytes);
}

template <class Stored>
Row load(const Stored& stored, uint8_t* bytes) {
  std::vector<float> values(stored.dimension);
  stored.decode(bytes, values);
  return {values.begin(), values.end()};
}

double dot(const Row& first, const Row& second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
}

// The entry that `token` completes, normalised and rotated.
Row compress(const LatentShape& shape, const LatentStoreOp::Arguments& arguments, int64_t token,
             const LatentStoreOp::Compressor& compressor, int first_column, int size) {
  const int last = arguments.batch.positions[token];
  const int own_first = last + 1 - shape.ratio;
  const int width = shape.compressor_width(size);
  Row entry(size);
  for (int channel = 0; channel < size; ++channel) {
    Row values;
    Row gates;
    for (int position = std::max(last + 1 - shape.pending_tokens(), 0); position <= last; ++position) {
      const float* inputs =
          shape.pending_row(arguments.cache, arguments.batch.token_sequences[token], position) + first_column;
      const int column = channel + (position >= own_first ? width - size : 0);
      values.push_back(inputs[column]);
      gates.push_back(double{inputs[width + column]} +
                      compressor.position_bias[position % shape.ratio * width + column]);
    }
    const double largest = std::ranges::max(gates);
    for (double& gate : gates) gate = std::exp(gate - largest);
    entry[channel] = dot(gates, values) / std::reduce(gates.begin(), gates.end());
  }
  rms_normalize(entry, compressor.norm, shape.norm_epsilon);
  rotate(entry, shape, arguments.frequencies, own_first);
  return entry;
}

void store_token(const LatentShape& shape, const LatentStoreOp::Arguments& arguments, int64_t token) {
  const int sequence = arguments.batch.token_sequences[token];
  const int position = arguments.batch.positions[token];
  Row row = read_row(arguments.latent, token);
  rms_normalize(row, arguments.norm, shape.norm_epsilon);
  rotate(row, shape, arguments.frequencies, position);
  store(shape.row(), row, shape.window_row(arguments.cache, sequence, position));
  if (shape.ratio == 0) return;
  std::copy_n(arguments.compressor_inputs.row<float>(token), shape.pending_width(),
              shape.pending_row(arguments.cache, sequence, position));
}

void store_entry(const LatentShape& shape, const LatentStoreOp::Arguments& arguments, int64_t token) {
  const int sequence = arguments.batch.token_sequences[token];
  const int position = arguments.batch.positions[token];
  if (shape.ratio == 0 || (position + 1) % shape.ratio != 0) return;
  const int entry = position / shape.ratio;
  store(shape.row(), compress(shape, arguments, token, arguments.entries, 0, shape.dimension),
        shape.entry_row(arguments.cache, sequence, entry));
  if (!shape.indexed()) return;
  const Row key = compress(shape, arguments, token, arguments.index_keys, shape.first_index_column(),
                           shape.index_dimension);
  store(shape.index_row(), hadamard(key), shape.index_key(arguments.cache, sequence, entry));
}

Row head_of(const MatrixView& queries, int64_t token, int head, int size) {
  return read_row(queries.slice_columns(int64_t{head} * size, size), token);
}

void attend(const LatentAttentionOp& op, const LatentAttentionOp::Arguments& arguments, int64_t token) {
  const LatentShape& shape = op.shape;
  const int position = arguments.batch.positions[token];
  std::vector<Row> rows(op.rows_taken(position));
  for (int index = 0; index < std::ssize(rows); ++index)
    rows[index] = load(shape.row(), op.row_taken(arguments, token, index));
  const std::vector<float> ones(shape.dimension, 1);
  for (int head = 0; head < op.heads; ++head) {
    Row query = head_of(arguments.queries, token, head, shape.dimension);
    rms_normalize(query, ones.data(), shape.norm_epsilon);
    rotate(query, shape, arguments.frequencies, position);
    Row scores;
    for (const Row& row : rows) scores.push_back(dot(query, row) / std::sqrt(shape.dimension));
    const double largest = std::max<double>(std::ranges::max(scores), arguments.sinks[head]);
    double total = std::exp(arguments.sinks[head] - largest);
    for (double& score : scores) total += score = std::exp(score - largest);
    Row output(shape.dimension);
    for (size_t index = 0; index < rows.size(); ++index) {
      const double weight = scores[index] / total;
      for (int column = 0; column < shape.dimension; ++column) output[column] += weight * rows[index][column];
    }
    rotate(output, shape, arguments.frequencies, -position);
    write_row(arguments.output.slice_columns(int64_t{head} * shape.dimension, shape.dimension), token,
              output);
  }
}

void select(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments, int64_t token) {
  if (op.shape.visible_entries(arguments.batch.positions[token]) <= op.top_k) return;
  const Row scores = index_scores(op, arguments, token);
  std::vector<int32_t> entries(scores.size());
  std::iota(entries.begin(), entries.end(), 0);
  std::ranges::stable_sort(entries, [&](int32_t first, int32_t second) {
    return !std::isnan(scores[second]) && (std::isnan(scores[first]) || scores[first] > scores[second]);
  });
  entries.resize(op.top_k);
  std::ranges::sort(entries);
  std::ranges::copy(entries, arguments.chosen.row<int32_t>(token));
}

}  // namespace

std::vector<double> index_scores(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments,
                                 int64_t token) {
  const LatentShape& shape = op.shape;
  const IndexRow stored = shape.index_row();
  const int position = arguments.batch.positions[token];
  std::vector<Row> queries;
  for (int head = 0; head < op.heads; ++head) {
    Row query = head_of(arguments.queries, token, head, shape.index_dimension);
    rotate(query, shape, arguments.frequencies, position);
    std::vector<uint8_t> rounded(stored.bytes());
    store(stored, hadamard(query), rounded.data());
    queries.push_back(load(stored, rounded.data()));
  }
  Row scores(shape.visible_entries(position));
  for (int entry = 0; entry < std::ssize(scores); ++entry) {
    const Row key =
        load(stored, shape.index_key(arguments.cache, arguments.batch.token_sequences[token], entry));
    for (int head = 0; head < op.heads; ++head)
      scores[entry] +=
          arguments.head_weights.row<float>(token)[head] * std::max(dot(queries[head], key), 0.0);
  }
  return scores;
}

void run(const LatentStoreOp& op, const LatentStoreOp::Arguments& arguments) {
  parallel_for(arguments.tokens(), 1,
               [&](int64_t token, int64_t) { store_token(op.shape, arguments, token); });
  parallel_for(arguments.tokens(), 1,
               [&](int64_t token, int64_t) { store_entry(op.shape, arguments, token); });
}

void run(const SelectEntriesOp& op, const SelectEntriesOp::Arguments& arguments) {
  parallel_for(arguments.tokens(), 1, [&](int64_t token, int64_t) { select(op, arguments, token); });
}

void run(const LatentAttentionOp& op, const LatentAttentionOp::Arguments& arguments) {
  parallel_for(arguments.tokens(), 1, [&](int64_t token, int64_t) { attend(op, arguments, token); });
}

}  // namespace nybble::reference
