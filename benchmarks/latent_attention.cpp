// Times each GPU kernel of one layer of DeepSeek-V4's attention, at the shapes of serving steps.
#include <algorithm>
#include <cstdio>

#include "nybble/backends/backends.h"
#include "nybble/bench/timing.h"
#include "nybble/layers/operation.h"
#include "nybble/verify/trial.h"

namespace nybble::bench {
namespace {

constexpr int kHeads = 64;
constexpr int kTopK = 512;
constexpr int64_t kCacheRows = 1 << 19;  // too many for L2

struct Step {
  int sequences;
  int run;  // tokens of each in this step
  int context;
};

constexpr Step kSteps[] = {{1, 1, 4096},  {1, 1, 131072}, {1, 1, 1048576}, {1, 4, 4096},
                           {8, 1, 4096},  {16, 1, 4096},  {32, 1, 4096},   {48, 1, 4096},
                           {64, 1, 4096}, {128, 1, 4096}, {1, 8192, 8192}};

// Random numbers, because zeros would let the GPU run cooler and so faster.
Buffer make_cache(Device& device, LatentRow stored) {
  constexpr int64_t kDistinctRows = 2048;
  std::vector<uint8_t> pattern(kDistinctRows * stored.bytes());
  std::vector<float> values(stored.dimension);
  for (int64_t row = 0; row < kDistinctRows; ++row) {
    for (int column = 0; column < stored.dimension; ++column)
      values[column] = 4 * random_unit(row, column) - 2;
    stored.encode(values, &pattern[row * stored.bytes()]);
  }
  Buffer cache = device.allocate(kCacheRows * stored.bytes(), "the KV cache");
  for (int64_t first = 0; first < kCacheRows; first += kDistinctRows)
    device.upload(cache.get() + first * stored.bytes(), pattern.data(), std::ssize(pattern));
  return cache;
}

// Each call has pages of its own, in random order.
class RandomPages {
 public:
  RandomPages(const Step& step, int64_t calls, int page_tokens, int page_rows, verify::Trial& memory)
      : stride_(ceil_div(step.context, page_tokens)), call_entries_(int64_t{step.sequences} * stride_) {
    std::vector<int32_t> table(calls * call_entries_);
    for (size_t index = 0; index < table.size(); ++index)
      table[index] = static_cast<int32_t>(random_bits(page_tokens, index) % (kCacheRows / page_rows));
    table_ = memory.store(table);
  }

  [[nodiscard]] PagedRows of_call(int64_t call, const Buffer& cache) const {
    return {cache.get(), table_ + call * call_entries_, stride_};
  }

 private:
  int32_t stride_;
  int64_t call_entries_;
  const int32_t* table_;
};

struct Tokens {
  std::vector<int32_t> starts = {0};
  std::vector<int32_t> sequences;
  std::vector<int32_t> positions;
  std::vector<int32_t> chosen;  // spread over all that each one sees
  int64_t rows_taken = 0;

  Tokens(const Step& step, const LatentAttentionOp& op) {
    for (int sequence = 0; sequence < step.sequences; ++sequence) {
      starts.push_back(starts.back() + step.run);
      sequences.insert(sequences.end(), step.run, sequence);
      for (int position = step.context - step.run; position < step.context; ++position) {
        positions.push_back(position);
        rows_taken += op.rows_taken(position);
        const int64_t visible = op.shape.visible_entries(position);
        for (int index = 0; index < op.top_k; ++index)
          chosen.push_back(static_cast<int32_t>((index * visible + position % (visible + 1) / 2) / op.top_k));
      }
    }
  }
};

void time_step(Device& device, const Step& step, const LatentAttentionOp& op, const Buffer& cache) {
  const int64_t count = int64_t{step.sequences} * step.run;
  const int64_t calls = std::max(256 / count, Method::of(device).least_calls);
  verify::Trial memory(device, count, DType::kBFloat16);
  const Tokens tokens(step, op);
  const RandomPages window(step, calls, kPageTokens, kPageTokens, memory);
  const RandomPages entries(step, calls, kCompressedPageTokens,
                            kCompressedPageTokens / std::max(op.shape.ratio, 1), memory);
  DeviceMatrix queries(device, DType::kBFloat16, count, int64_t{op.heads} * op.shape.dimension);
  const DeviceMatrix output(device, DType::kBFloat16, count, queries.view().columns);
  queries.randomize(1);
  LatentAttentionOp::Arguments arguments{
      .queries = queries.view(),
      .frequencies = memory.floats(op.shape.rotated / 2),
      .sinks = memory.floats(op.heads),
      .batch = {step.sequences, memory.store(tokens.starts), memory.store(tokens.sequences),
                memory.store(tokens.positions)},
      .chosen = MatrixView::dense(memory.store(tokens.chosen), DType::kFloat32, count, op.top_k),
      .output = output.view()};
  const Operation<LatentAttentionOp> planned(op, device.description(), {.max_tokens = count});
  for (const Kernel<LatentAttentionOp>& kernel : catalogue().kernels<LatentAttentionOp>()) {
    if (kernel.backend != Backend::kCuda) continue;
    const Assessment assessment = assess(kernel, op, count, device.description());
    if (!assessment.reasons.empty()) continue;
    const LaunchContext context = memory.context(assessment.workspace_bytes);
    const CallTime time = time_calls(device, calls, [&] {
      for (int64_t call = 0; call < calls; ++call) {
        arguments.cache = {.window = window.of_call(call, cache), .entries = entries.of_call(call, cache)};
        kernel.launch(op, arguments, context);
      }
    });
    const bool is_planned = planned.plan().range_for(count).chosen().kernel == kernel.name;
    std::printf(
        "ratio %3d, %3d x %4d tokens, context %7d %8.1f us %4.0f TFLOP/s  %s%s\n", op.shape.ratio,
        step.sequences, step.run, step.context, time.microseconds,
        4.0 * static_cast<double>(tokens.rows_taken * queries.view().columns) / time.microseconds / 1e6,
        std::string(kernel.name).c_str(), is_planned ? " (planned)" : "");
  }
}

}  // namespace
}  // namespace nybble::bench

// With the argument bf16, the cache is unrounded.
int main(int count, char** words) try {
  using namespace nybble;
  require(count == 1 || (count == 2 && words[1] == name_of(KvFormat::kBFloat16)), "usage: ", words[0],
          " [bf16]");
  const auto device = open_device("cuda");
  LatentShape shape{512, 64, 128, 0, 0, count == 1 ? KvFormat::kFp8E4m3 : KvFormat::kBFloat16};
  const Buffer cache = bench::make_cache(*device, shape.row());
  std::printf("%s, %d heads, %s\n", device->description().name.c_str(), bench::kHeads,
              shape.describe().c_str());
  for (const int ratio : {0, kIndexedRatio, 128}) {
    shape.ratio = ratio;
    shape.index_dimension = shape.indexed() ? 128 : 0;
    for (const bench::Step& step : bench::kSteps)
      bench::time_step(*device, step, {shape, bench::kHeads, shape.indexed() ? bench::kTopK : 0}, cache);
  }
} catch (const nybble::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
