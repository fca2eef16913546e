// The whole of the delta rule in one launch, a token at a time: convolution, gates, update and gated norm.
// A block takes one value head of one sequence, and holds its state in registers, so memory sees the state
// once in each direction however many tokens are replayed or drafted.
//
// A thread has two roles. It owns one of the head's inputs, with that input's convolution and history. And it
// holds part of the state: eight lanes share a row, so that a warp moves whole 128-byte lines.
#include "nybble/backends/cuda/delta/gates.cuh"
#include "nybble/backends/cuda/delta/launchers.h"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/product/shapes.h"
#include "nybble/backends/cuda/ptx/architecture.cuh"
#include "nybble/backends/cuda/ptx/async_copy.cuh"
#include "nybble/backends/cuda/ptx/dependent_launch.cuh"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kRowLanes = 8;
constexpr int kRowsAtOnce = kThreads / kRowLanes;

template <int kKeys, int kValues>
struct alignas(16) TokenInputs {
  float inputs[2 * kKeys + kValues + 4];  // convolved q, k and v; then the strength and the decay
  float squares[2 * kKeys / 32];          // of q and k, by warp
};

template <int kCount>
__device__ float sum_of(const float* values) {
  float sum = 0;
#pragma unroll
  for (int index = 0; index < kCount; ++index) sum += values[index];
  return sum;
}

template <int kKeys, int kValues>
class StatePart {
 public:
  static constexpr int kRows = kValues / kRowsAtOnce;

  // The row whose output this thread writes, if it is less than kValues.
  __device__ static int output_row() {
    return threadIdx.x / kRowLanes + threadIdx.x % kRowLanes * kRowsAtOnce;
  }

  // Calls visit(this thread's four values, their place in `head`).
  template <class Visit>
  __device__ void pair_with(float* head, Visit visit) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) visit(quads_[row][quad], place(head, row, quad));
    }
  }

  // Gives S q for output_row(), or 0. q and k are scaled after their products, which saves a barrier.
  // If it `stores`, each value leaves for `head` as soon as it is ready, since the launch ends with the last.
  __device__ float take_in(const TokenInputs<kKeys, kValues>& token, float* head, bool stores) {
    constexpr int kWarps = kKeys / 32;
    const float4* query = reinterpret_cast<const float4*>(token.inputs) + threadIdx.x % kRowLanes;
    const float4* key = query + kKeys / 4;
    const float key_scale = rsqrtf(sum_of<kWarps>(token.squares + kWarps) + kUnitLengthEpsilon);
    const float strength = token.inputs[2 * kKeys + kValues];
    const float decay = token.inputs[2 * kKeys + kValues + 1];

    float changes[kRows] = {};
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        changes[row] = add_dot(changes[row], quads_[row][quad], key[quad * kRowLanes]);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float value = token.inputs[2 * kKeys + threadIdx.x / kRowLanes + row * kRowsAtOnce];
      changes[row] = strength * key_scale * (value - decay * key_scale * warp_sum<kRowLanes>(changes[row]));
    }
    __syncwarp();  // k is read again, as keeping it would spill

    float read_outs[kRows] = {};
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        float4& four = quads_[row][quad];
        four = {decay * four.x, decay * four.y, decay * four.z, decay * four.w};
        add_scaled(four, changes[row], key[quad * kRowLanes]);
        if (stores) place(head, row, quad) = four;
        read_outs[row] = add_dot(read_outs[row], four, query[quad * kRowLanes]);
      }
    }
    float own = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float sum = warp_sum<kRowLanes>(read_outs[row]);
      if (threadIdx.x % kRowLanes == row) own = sum;
    }
    return own * rsqrtf((sum_of<kWarps>(token.squares) + kUnitLengthEpsilon) * kKeys);
  }

 private:
  static constexpr int kQuads = kKeys / 4 / kRowLanes;

  __device__ static float4& place(float* head, int row, int quad) {
    float4* first =
        reinterpret_cast<float4*>(head + threadIdx.x / kRowLanes * kKeys) + threadIdx.x % kRowLanes;
    return first[row * kRowsAtOnce * kKeys / 4 + quad * kRowLanes];
  }

  float4 quads_[kRows][kQuads];
};

// With the published models' heads, one block computes while a second moves its state. Even so memory would
// often be idle, so each block asks L2 for the state of the one `runs_ahead` later.
// Before Hopper, that second block would make registers spill.
template <int kKeys, int kValues>
__global__ void __launch_bounds__(kThreads, kKeys == kValues && kCompiledCapability >= 90 ? 2 : 1)
    recur(DeltaRuleOp op, DeltaRuleOp::Arguments arguments, int runs_ahead) {
  constexpr int kChannels = 2 * kKeys + kValues;
  constexpr int kHistoryColumns = kChannels + 8;
  __shared__ TokenInputs<kKeys, kValues> token;
  __shared__ float4 all_taps[kChannels];  // only its own thread reads each, but registers are short
  __shared__ float2 decay;                // likewise: the bias and the rate
  __shared__ __align__(16) float output_squares[kThreads / 32];

  ptx::let_next_kernel_start();
  const int head = blockIdx.x % op.heads.value_heads;
  const int sequence = arguments.first_sequence() + blockIdx.x / op.heads.value_heads;
  const int first = arguments.batch.run_starts[sequence];
  const int tokens = arguments.batch.run_starts[sequence + 1] - first;
  if (tokens == 0) return;
  const SlotRow use = arguments.states.rows[sequence];
  const HeadSlot source(op, arguments, use.source, head);
  if (!op.takes_short_runs) ptx::wait_for_previous_kernel();
  StatePart<kKeys, kValues> state;
  state.pair_with(source.state, [](float4& held, const float4& stored) { held = stored; });
  const int input = threadIdx.x;
  const bool has_input = input < kChannels + 2;
  Bf16 tail[kConvolutionTail] = {};
#pragma unroll
  for (int age = 0; age < kConvolutionTail && has_input; ++age)
    tail[age] = source.history[age * kHistoryColumns + input];
  ptx::prefetch_lines<true>(source.history + kConvolutionTail * kHistoryColumns,
                            use.replayed_tokens * kHistoryColumns * int{sizeof(Bf16)});
  if (const int later = sequence + runs_ahead; later < arguments.first_sequence() + arguments.sequences()) {
    ptx::prefetch_lines<true>(HeadSlot(op, arguments, arguments.states.rows[later].source, head).state,
                              kKeys * kValues * 4);
  }

  if (input < kChannels) all_taps[input] = load_taps(arguments, op.heads.channel_of(head, input));
  const int column = has_input ? op.heads.column_of(head, input) : 0;
  const int row = StatePart<kKeys, kValues>::output_row();
  const float norm_weight = row < kValues ? arguments.norm_weight[row] : 0;
  if (input == kChannels + 1) decay = {arguments.decay_biases[head], arguments.decay_rates[head]};
  const int gate_column = op.heads.output_gate_column(head);

  const int taken = use.has_draft != 0 ? 0 : tokens;
  const HeadSlot target(op, arguments, use.slot, head);
  const auto store_tail = [&] {
#pragma unroll
    for (int age = 0; age < kConvolutionTail && has_input; ++age)
      target.history[age * kHistoryColumns + input] = tail[age];
  };
  if (taken + use.replayed_tokens == 0 && use.slot != use.source) {
    state.pair_with(target.state, [](const float4& held, float4& stored) { stored = held; });
    store_tail();
  }
  // Steps below 0 are replayed. They touch nothing but the slot, so they need not wait for the projections.
  Bf16 next = {};
#pragma unroll 1
  for (int step = -use.replayed_tokens; step < tokens; ++step) {
    if (step == 0) ptx::wait_for_previous_kernel();
    Bf16 own = next;
    if (has_input && step < 0) {
      own = source.history[(kConvolutionTail + use.replayed_tokens + step) * kHistoryColumns + input];
    } else if (has_input) {
      if (step == 0) own = arguments.projected.row<Bf16>(first)[column];
      if (step + 1 < tokens) next = arguments.projected.row<Bf16>(first + step + 1)[column];
    }
    const bool writes = step >= 0 && row < kValues;
    const Bf16 gate = writes ? arguments.projected.row<Bf16>(first + step)[gate_column + row] : Bf16{};
    if (input < kChannels) {
      const float convolved = convolve(all_taps[input], tail[0], tail[1], tail[2], own);
      token.inputs[input] = convolved;
      if (input < 2 * kKeys) {
        const float squares = warp_sum(convolved * convolved);
        if (lane_index() == 0) token.squares[input / 32] = squares;
      }
    } else if (has_input) {
      token.inputs[input] = input == kChannels ? sigmoid(own) : fast_exp2(log_decay(own, decay.x, decay.y));
    }
    tail[0] = tail[1];
    tail[1] = tail[2];
    tail[2] = own;
    if (has_input && step >= taken) target.history[(kConvolutionTail + step) * kHistoryColumns + input] = own;
    if (step + 1 == taken) store_tail();
    __syncthreads();

    const float read_out = state.take_in(token, target.state, step + 1 == taken);
    const float squares = warp_sum(read_out * read_out);
    if (lane_index() == 0) output_squares[threadIdx.x / 32] = squares;
    __syncthreads();

    if (writes) {
      const float scale = rsqrtf(sum_of<kThreads / 32>(output_squares) / kValues + op.norm_epsilon);
      const float z = gate;
      arguments.output.row<Bf16>(first + step)[head * kValues + row] =
          read_out * scale * norm_weight * z * sigmoid(z);
    }
  }
}

}  // namespace

void launch_delta_recurrent(const DeltaRuleOp& op, const DeltaRuleOp::Arguments& arguments,
                            const LaunchContext& context) {
  const DeviceDescription& device = *context.device;
  const bool wide_values = op.heads.value_dimension == 128;
  const auto kernel = op.heads.key_dimension == 128 ? (wide_values ? recur<128, 128> : recur<128, 64>)
                                                    : (wide_values ? recur<64, 128> : recur<64, 64>);
  // Further ahead, the states would leave L2 before their blocks start.
  const int runs_ahead = std::max(device.processors * 3 / 4 / op.heads.value_heads, 1);
  // A spread product leaves few multiprocessors free, and two blocks on one of them take twice as long.
  const int64_t blocks = int64_t{arguments.sequences()} * op.heads.value_heads;
  const bool spreads = device.has(Feature::kDependentLaunch) && blocks <= device.processors;
  launch(kernel, {dim3(blocks), kThreads, spreads ? lone_block_shared_bytes(device) : 0}, context, op,
         arguments, runs_ahead);
}

}  // namespace nybble::cuda
