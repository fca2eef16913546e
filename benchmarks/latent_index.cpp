// Times what one layer of DeepSeek-V4-Flash does to fill its cache, and to choose among its entries, on the
// GPU.
#include <cstdio>
#include <numeric>
#include <string>

#include "nybble/bench/timing.h"
#include "nybble/layers/operation.h"
#include "nybble/verify/selftest.h"
#include "nybble/verify/trial.h"

namespace nybble::bench {
namespace {

constexpr int kHeads = 64;
constexpr int kTopK = 512;
constexpr int64_t kCalls = 8;
constexpr const char* kWarps = "cuda_select_entries_warps";
constexpr const char* kWarpgroups = "cuda_select_entries_warpgroups";

LatentShape shape_of(int ratio) { return {512, 64, 128, ratio, ratio == kIndexedRatio ? 128 : 0}; }

// Runs of equal length, each of which ends its sequence's `context`. Those of one token decode.
class Step {
 public:
  Step(Device& device, int32_t sequences, int32_t run, int32_t context)
      : device_(&device),
        sequences_(sequences),
        context_(context),
        tokens_(int64_t{sequences} * run),
        memory_(device, tokens_, DType::kBFloat16) {
    std::vector<int32_t> starts(sequences + 1);
    std::vector<int32_t> owners(tokens_);
    std::vector<int32_t> positions(tokens_);
    for (int32_t token = 0; token < tokens_; ++token) {
      starts[token / run + 1] = token + 1;
      owners[token] = token / run;
      positions[token] = context - run + token % run;
    }
    batch_ = {.sequences = sequences,
              .run_starts = memory_.store(starts),
              .token_sequences = memory_.store(owners),
              .positions = memory_.store(positions),
              .short_runs = run == 1 ? sequences : 0,
              .short_tokens = run == 1 ? sequences : 0};
  }

  double time_store(int ratio) {
    const LatentShape shape = shape_of(ratio);
    const auto compressor = [&](int size) {
      return LatentStoreOp::Compressor{memory_.floats(int64_t{ratio} * shape.compressor_width(size)),
                                       memory_.floats(size)};
    };
    // Only the pages near a run's end are distinct, as in a window.
    const auto recent = [&](int page_tokens, int page_rows, int row_bytes) {
      const int64_t pages = (tokens_ / sequences_ + shape.pending_tokens()) / page_tokens + 2;
      return paged(page_tokens, pages,
                   memory_.random(DType::kFloat32, sequences_ * pages * page_rows, row_bytes / 4).data);
    };
    const int entries = kCompressedPageTokens / ratio;
    return time(LatentStoreOp{shape},
                {memory_.random(DType::kFloat32, tokens_, shape.dimension),
                 memory_.random(DType::kFloat32, tokens_, shape.pending_width()),
                 memory_.floats(shape.rotated / 2),
                 memory_.floats(shape.dimension),
                 compressor(shape.dimension),
                 shape.indexed() ? compressor(shape.index_dimension) : LatentStoreOp::Compressor{},
                 batch_,
                 {recent(kPageTokens, kPageTokens, shape.row().bytes()),
                  recent(kPageTokens, kPageTokens, 4 * shape.pending_width()),
                  recent(kCompressedPageTokens, entries, shape.row().bytes()),
                  shape.indexed() ? recent(kCompressedPageTokens, entries, shape.index_row().bytes())
                                  : PagedRows{}}});
  }

  // With this kernel, or else the planner's choice.
  double time_select(const char* kernel = nullptr) {
    const LatentShape shape = shape_of(kIndexedRatio);
    const IndexRow stored = shape.index_row();
    const int64_t pages = ceil_div(context_, kCompressedPageTokens);
    std::vector<uint8_t> keys(sequences_ * pages * kCompressedPageTokens / kIndexedRatio * stored.bytes());
    for (size_t index = 0; index < keys.size(); ++index) {
      const bool is_scale = static_cast<int>(index % stored.bytes()) >= stored.scales_offset();
      keys[index] = static_cast<uint8_t>(is_scale ? 125 + random_bits(1, index) % 2 : random_bits(1, index));
    }
    return time(SelectEntriesOp{shape, kHeads, kTopK, 1 << 20},
                {memory_.random(DType::kBFloat16, tokens_, int64_t{kHeads} * shape.index_dimension),
                 memory_.random(DType::kFloat32, tokens_, kHeads),
                 memory_.floats(shape.rotated / 2),
                 batch_,
                 {{}, {}, {}, paged(kCompressedPageTokens, pages, memory_.store(keys))},
                 memory_.random(DType::kFloat32, tokens_, kTopK)},
                kernel);
  }

 private:
  // Each sequence goes round `pages` of its own.
  PagedRows paged(int page_tokens, int64_t pages, void* data) {
    const int32_t stride = ceil_div(context_, page_tokens);
    std::vector<int32_t> table(int64_t{sequences_} * stride);
    for (int64_t index = 0; index < std::ssize(table); ++index)
      table[index] = static_cast<int32_t>(index / stride * pages + index % stride % pages);
    return {static_cast<std::byte*>(data), memory_.store(table), stride};
  }

  template <class Op>
  double time(const Op& op, const typename Op::Arguments& arguments, const char* kernel = nullptr) {
    PlanOptions options{.max_tokens = tokens_};
    if (kernel != nullptr) options.kernels.emplace(Op::kName, kernel);
    const Operation<Op> operation(op, device_->description(), options);
    const LaunchContext context = memory_.context(operation.plan().workspace_bytes());
    return time_calls(*device_, kCalls,
                      [&] {
                        for (int64_t call = 0; call < kCalls; ++call) operation.run(arguments, context);
                      })
        .microseconds;
  }

  Device* device_;
  int32_t sequences_;
  int32_t context_;
  int64_t tokens_;
  verify::Trial memory_;
  RaggedBatch batch_;
};

}  // namespace
}  // namespace nybble::bench

// Each argument is a step, SEQUENCESxTOKENS@CONTEXT. Calls repeat on the same memory, so what fits stays in
// L2.
int main(int count, char** steps) try {
  const auto device = nybble::open_device("cuda");
  for (const auto& report : nybble::verify::selftest(
           *device, {.token_counts = {1, 37},
                    .kernels = {"cuda_latent_store", nybble::bench::kWarps, nybble::bench::kWarpgroups}})) {
    if (report.failure) nybble::fail(report.kernel, " is wrong: ", *report.failure);
  }
  std::printf("%-18s %10s %10s %10s %10s (microseconds)\n", "step", "store 4", "store 128", "select",
              "on warps");
  for (const std::string text : std::span(steps, count).subspan(1)) {
    const auto after = [&](char mark) { return std::stoi(text.substr(text.find(mark) + 1)); };
    nybble::bench::Step step(*device, std::stoi(text), after('x'), after('@'));
    std::printf("%-18s %10.1f %10.1f %10.1f %10.1f\n", text.c_str(), step.time_store(4), step.time_store(128),
                step.time_select(), step.time_select(nybble::bench::kWarps));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
