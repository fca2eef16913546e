// Times a layer's attention on the GPU at the shapes of serving steps, as the planner would launch it.
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <span>

#include "nybble/bench/timing.h"
#include "nybble/layers/operation.h"
#include "nybble/verify/trial.h"

namespace nybble::bench {
namespace {

constexpr HeadShape kGptOss{64, 8, 64};
constexpr HeadShape kQwen{32, 4, 128};
constexpr HeadShape kQwenHybrid{16, 2, 256, true};
constexpr int kLongestDraftRun = 5;

struct Step {
  HeadShape heads;
  int window;
  int sequences;
  int shortest;  // contexts are spread evenly from this length to the next
  int longest;
  int run = 1;  // tokens of each sequence in this step

  [[nodiscard]] bool has_prompts() const { return run > kLongestDraftRun; }
};

constexpr Step kSteps[] = {
    // Large batches of decoding.
    {kGptOss, 0, 2048, 1000, 2000},
    {kGptOss, 0, 512, 1000, 2000},
    {kGptOss, 128, 2048, 1000, 2000},
    {kGptOss, 128, 512, 1000, 2000},
    {kQwen, 0, 2048, 100, 200},
    {kQwen, 0, 512, 100, 200},
    // Smaller ones.
    {kGptOss, 0, 128, 1000, 2000},
    {kGptOss, 0, 32, 1000, 2000},
    {kQwen, 0, 128, 100, 200},
    {kQwen, 0, 8, 100, 200},
    {kQwenHybrid, 0, 64, 1000, 2000},
    // One stream.
    {kGptOss, 0, 1, 1024, 1024},
    {kGptOss, 128, 1, 1024, 1024},
    {kGptOss, 0, 1, 32768, 32768},
    {kQwen, 0, 1, 1024, 1024},
    {kQwen, 0, 1, 32768, 32768},
    {kQwenHybrid, 0, 1, 1024, 1024},
    {kQwenHybrid, 0, 1, 32768, 32768},
    // Four drafts.
    {kGptOss, 0, 1, 1024, 1024, 5},
    {kGptOss, 0, 1, 32768, 32768, 5},
    {kQwen, 0, 1, 1024, 1024, 5},
    {kQwen, 0, 1, 32768, 32768, 5},
    {kQwenHybrid, 0, 1, 1024, 1024, 5},
    {kQwenHybrid, 0, 1, 32768, 32768, 5},
    // Prompts.
    {kGptOss, 0, 8, 1000, 1000, 1000},
    {kGptOss, 0, 1, 8192, 8192, 8192},
    {kGptOss, 128, 1, 8192, 8192, 8192},
    {kQwen, 0, 80, 100, 100, 100},
    {kQwen, 0, 8, 1000, 1000, 1000},
    {kQwen, 0, 1, 1024, 1024, 1024},
    {kQwen, 0, 1, 8192, 8192, 8192},
    {kQwenHybrid, 0, 1, 8192, 8192, 8192},
    // Short ones.
    {kGptOss, 0, 1, 16, 16, 16},
    {kGptOss, 128, 1, 16, 16, 16},
    {kGptOss, 0, 1, 128, 128, 128},
    {kQwen, 0, 1, 8, 8, 8},
    {kQwen, 0, 1, 24, 24, 24},
    {kQwen, 0, 1, 64, 64, 64},
    {kQwen, 0, 1, 128, 128, 128},
    {kQwenHybrid, 0, 1, 24, 24, 24},
    {kQwenHybrid, 0, 1, 128, 128, 128},
    // After a cached context.
    {kGptOss, 0, 1, 32768, 32768, 16},
    {kGptOss, 0, 1, 4224, 4224, 128},
    {kGptOss, 128, 1, 4224, 4224, 128},
    {kQwen, 0, 1, 2048, 2048, 16},
    {kQwen, 0, 1, 2560, 2560, 16},
    {kQwen, 0, 1, 384, 384, 128},
    {kQwen, 0, 1, 1152, 1152, 128},
    {kQwen, 0, 1, 4224, 4224, 128},
    {kQwen, 0, 1, 32768, 32768, 8},
    {kQwen, 0, 1, 32768, 32768, 64},
    {kQwen, 0, 1, 32768, 32768, 128},
    {kQwen, 0, 1, 32768, 32768, 1024},
    {kQwen, 0, 4, 2000, 32768, 100},
    {kQwenHybrid, 0, 1, 4224, 4224, 128},
    {kQwenHybrid, 0, 1, 32768, 32768, 128}};

struct Batch {
  RaggedBatch on_device;
  int64_t pages = 0;
  int64_t keys_read = 0;
  int64_t scores = 0;  // of one query head
};

// Pages are in random order, as in a server that has run for a while.
Batch make_batch(const Step& step, const AttentionOp& op, verify::Trial& memory) {
  const int stride = ceil_div(step.longest, kPageTokens);
  std::vector<int32_t> starts = {0};
  std::vector<int32_t> sequences;
  std::vector<int32_t> positions;
  std::vector<int32_t> table(int64_t{step.sequences} * stride);
  std::mt19937 random(1);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, random);
  int64_t keys_read = 0;
  int64_t scores = 0;
  int longest_context = 0;
  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    const int length = std::uniform_int_distribution(step.shortest, step.longest)(random);
    starts.push_back(starts.back() + step.run);
    sequences.insert(sequences.end(), step.run, sequence);
    for (int position = length - step.run; position < length; ++position) {
      positions.push_back(position);
      scores += position + 1 - op.first_visible_key(position);
    }
    keys_read += length - op.first_visible_key(length - step.run);
    longest_context = std::max(longest_context, length - step.run);
  }
  RaggedBatch batch{step.sequences,          memory.store(starts), memory.store(sequences),
                    memory.store(positions), memory.store(table),  stride};
  if (step.has_prompts()) {
    batch.longest_prompt = step.run;
    batch.longest_prompt_context = longest_context;
  }
  return {batch, std::ssize(table), keys_read, scores};
}

// Random numbers, because zeros would let the GPU run cooler and so faster.
Buffer make_cache(Device& device, const AttentionOp& op, int64_t pages, verify::Trial& memory) {
  constexpr int64_t kDistinctPages = 256;
  const int64_t page_bytes = KvLayout(op.kv_format, op.heads).page_bytes();
  std::vector<std::byte> pattern(kDistinctPages * page_bytes);
  device.download(pattern.data(), memory.random_cache(op.kv_format, op.heads, kDistinctPages, 1),
                  std::ssize(pattern));
  Buffer cache = device.allocate(round_up(pages, kDistinctPages) * page_bytes, "the KV cache");
  for (int64_t first = 0; first < pages; first += kDistinctPages) {
    device.upload(cache.get() + first * page_bytes, pattern.data(), std::ssize(pattern));
  }
  return cache;
}

void time_step(Device& device, const Step& step, KvFormat format) {
  constexpr int64_t kMostLayers = 48;
  const AttentionOp op{step.heads, 0.1F, step.window, format, step.has_prompts() ? 0 : step.run};
  const int64_t tokens = int64_t{step.sequences} * step.run;
  const Operation<AttentionOp> attention(op, device.description(), {.max_tokens = tokens});
  verify::Trial memory(device, tokens, DType::kBFloat16);
  const Batch batch = make_batch(step, op, memory);
  const int64_t page_bytes = KvLayout(format, op.heads).page_bytes();
  const int64_t bytes = 2 * batch.keys_read * page_bytes / kPageTokens;
  // Calls take turns over several layers' caches, so that a large batch finds nothing in L2.
  const int64_t layers = std::min(ceil_div(int64_t{1} << 28, bytes), kMostLayers);
  const Buffer cache = make_cache(device, op, 2 * layers * batch.pages, memory);
  const std::vector<float> sinks(step.heads == kGptOss ? op.heads.query_heads : 0, 1);
  AttentionOp::Arguments arguments{.queries = memory.activations(op.heads.first_key_column()),
                                   .sinks = sinks.empty() ? nullptr : memory.store(sinks),
                                   .batch = batch.on_device,
                                   .output = memory.output(DType::kBFloat16, op.heads.query_width())};
  const LaunchContext context = memory.context(attention.plan().workspace_bytes());
  const int64_t calls = round_up(Method::of(device).least_calls, layers);
  const CallTime time = time_calls(device, calls, [&] {
    for (int64_t call = 0; call < calls; ++call) {
      std::byte* keys = cache.get() + call % layers * 2 * batch.pages * page_bytes;
      arguments.cache = {keys, keys + batch.pages * page_bytes};
      attention.run(arguments, context);
    }
  });
  std::printf("%4d x %4d tokens, contexts %5d-%5d %9.1f us %5.0f GB/s %4.0f TFLOP/s  %s\n", step.sequences,
              step.run, step.shortest, step.longest, time.microseconds,
              static_cast<double>(bytes) / time.microseconds / 1e3,
              4.0 * static_cast<double>(batch.scores * op.heads.query_width()) / time.microseconds / 1e6,
              op.describe().c_str());
}

}  // namespace
}  // namespace nybble::bench

// The arguments name the KV types to time; by default, all. With --prompts first, it times only those.
int main(int count, char** names) try {
  const bool only_prompts = count > 1 && names[1] == std::string_view("--prompts");
  const std::span formats(names + (only_prompts ? 2 : 1), names + count);
  const auto device = nybble::open_device("cuda");
  std::printf("%s reads memory at %.0f GB/s\n", device->description().name.c_str(),
              device->measure_limits().bytes_per_second / 1e9);
  for (const nybble::bench::Step& step : nybble::bench::kSteps) {
    if (only_prompts && !step.has_prompts()) continue;
    for (const nybble::KvFormat format : nybble::kKvFormats) {
      const auto is_named = [&](std::string_view name) { return name == name_of(format); };
      if (formats.empty() || std::ranges::any_of(formats, is_named))
        nybble::bench::time_step(*device, step, format);
    }
  }
} catch (const nybble::Error& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
