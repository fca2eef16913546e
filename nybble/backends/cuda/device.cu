#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "nybble/backends/cuda/backend.h"
#include "nybble/backends/cuda/discovery.h"
#include "nybble/backends/cuda/launch.cuh"
#include "nybble/backends/cuda/limits.h"
#include "nybble/backends/cuda/weights/layout.h"
#include "nybble/backends/cuda/weights/pack.h"
#include "nybble/backends/host/available_memory.h"
#include "nybble/core/byte_size.h"

namespace nybble::cuda {
namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

// CUDA clamps `priority` to its range, in which less is more urgent.
Owned<cudaStream_t> create_stream(int priority = 0) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "create a stream");
  return {stream, cudaStreamDestroy};
}

Owned<cudaEvent_t> create_event(unsigned flags = cudaEventDefault) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  return {event, cudaEventDestroy};
}

// Polls, because CUDA's own wait has no time limit, and a GPU that hangs must not hang its callers.
void wait_for(cudaEvent_t event) {
  constexpr std::chrono::minutes kLongestWait{10};
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  cudaError_t status = cudaSuccess;
  while ((status = cudaEventQuery(event)) == cudaErrorNotReady) {
    require(std::chrono::steady_clock::now() < deadline, "the GPU has not finished its work after ",
            kLongestWait.count(), " minutes");
    std::this_thread::yield();
  }
  check(status, "finish its work");
}

// A second queue. It goes first, or a persistent kernel would leave it no room.
struct Aside {
  Owned<cudaStream_t> stream;
  Owned<cudaEvent_t> event;
  bool is_pending = false;

  // What `later` gets from now on waits for what `earlier` has so far.
  void order(cudaStream_t earlier, cudaStream_t later) const {
    check(cudaEventRecord(event.get(), earlier), "record an event");
    check(cudaStreamWaitEvent(later, event.get()), "wait for an event");
  }
};

// [rows, fp8_scales_per_row()]
std::vector<float> dense_fp8_scales(const WeightMatrix& matrix) {
  const int64_t per_row = fp8_scales_per_row(matrix);
  std::vector<float> scales(matrix.rows * per_row);
  for (int64_t index = 0; index < std::ssize(scales); ++index) {
    scales[index] = matrix.fp8_scales.at(index / per_row, index % per_row);
  }
  return scales;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(DeviceDescription description) : description_(std::move(description)) {}

  const DeviceDescription& description() const override { return description_; }
  void* stream() const override { return queue(); }

  int64_t free_memory() const override {
    select();
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "ask for free memory");
    return host::available_gpu_memory(description_, static_cast<int64_t>(free));
  }

  Buffer allocate(int64_t bytes, std::string_view purpose) override {
    select();
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail("not enough GPU memory for ", purpose, ": it needs ", describe_bytes(bytes), ", and ",
           description_.name, " has ", describe_bytes(free_memory()), " free");
    }
    check(status, "allocate memory");
    Buffer buffer(static_cast<std::byte*>(memory), [](std::byte* pointer) { cudaFree(pointer); });
    check(cudaMemsetAsync(memory, 0, bytes, queue()), "clear memory");
    return buffer;
  }

  // From pageable memory, the copy returns only once the driver has taken the source.
  void upload(void* target, const void* source, int64_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, queue()), "copy to the GPU");
  }

  void download(void* target, const void* source, int64_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, queue()), "copy from the GPU");
    synchronize();
  }

  void synchronize() override { check(cudaStreamSynchronize(queue()), "finish its work"); }

  Buffer allocate_staging(int64_t bytes) override {
    select();
    void* memory = nullptr;
    check(cudaMallocHost(&memory, std::max<int64_t>(bytes, 1)), "allocate pinned host memory");
    return {static_cast<std::byte*>(memory), [](std::byte* pointer) { cudaFreeHost(pointer); }};
  }

  void queue_copy(const RowCopy& copy) override {
    const bool dense =
        copy.count == 1 || (copy.source_stride == copy.bytes && copy.target_stride == copy.bytes);
    check(dense
              ? cudaMemcpyAsync(copy.target, copy.source, copy.count * copy.bytes, cudaMemcpyDefault, queue())
              : cudaMemcpy2DAsync(copy.target, copy.target_stride, copy.source, copy.source_stride,
                                  copy.bytes, copy.count, cudaMemcpyDefault, queue()),
          "copy between the host and the GPU");
  }

  Fence queue_fence() override {
    select();
    const std::shared_ptr<CUevent_st> event = create_event(cudaEventDisableTiming);
    check(cudaEventRecord(event.get(), queue()), "record an event");
    return [event] { wait_for(event.get()); };
  }

  void queue_aside(const std::function<void(void* stream)>& launch) override {
    select();
    if (!aside_) aside_.emplace(Aside{create_stream(-1), create_event(cudaEventDisableTiming)});
    aside_->order(queue(), aside_->stream.get());
    aside_->is_pending = true;
    launch(aside_->stream.get());
  }

  void rejoin() override {
    if (aside_ && std::exchange(aside_->is_pending, false)) aside_->order(aside_->stream.get(), queue());
  }

  // Stored rows pass through a small staging buffer, so the GPU never holds a second copy of a large matrix.
  void pack(const WeightMatrix& source, const PackedWeight& target, int64_t expert,
            int64_t first_row) override {
    require_aligned_fp8_blocks(source, target.shape, first_row);
    if (source.recipe) return pack_rows(source, target, expert, first_row, stream());
    constexpr int64_t kStagingBytes = 8 << 20;
    const int64_t rows_at_once = kStagingBytes / (stored_bytes(source.format, source.columns) +
                                                  fp8_scales_per_row(source) * int64_t{sizeof(float)});
    require(rows_at_once > 0, source.name, ": a row may take at most ", describe_bytes(kStagingBytes));
    if (!staging_) staging_ = allocate(kStagingBytes, "loading weights");
    for (int64_t row = 0; row < source.rows; row += rows_at_once) {
      pack_rows(stage(source.slice_rows(row, std::min(rows_at_once, source.rows - row))), target, expert,
                first_row + row, stream());
    }
  }

  Graph capture(std::function<void()> work) override {
    const Owned<cudaGraph_t> graph = record(work);
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiate(&instance, graph.get(), 0), "instantiate a graph");
    return [executable = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy), this] {
      check(cudaGraphLaunch(executable.get(), queue()), "launch a graph");
    };
  }

  std::optional<int64_t> count_launches(const std::function<void()>& work) override {
    size_t nodes = 0;
    check(cudaGraphGetNodes(record(work).get(), nullptr, &nodes), "count a graph's launches");
    return static_cast<int64_t>(nodes);
  }

  double time_microseconds(const std::function<void()>& work) override {
    select();
    const Owned<cudaEvent_t> start = create_event();
    const Owned<cudaEvent_t> stop = create_event();
    check(cudaEventRecord(start.get(), queue()), "record an event");
    work();
    check(cudaEventRecord(stop.get(), queue()), "record an event");
    synchronize();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "read its clock");
    return milliseconds * 1e3;
  }

  MeasuredLimits measure_limits() override { return cuda::measure_limits(*this); }

 private:
  // CUDA's current device belongs to the thread, and any thread may use this one.
  void select() const { check(cudaSetDevice(ordinal_), "select the GPU"); }

  cudaStream_t queue() const {
    select();
    return stream_.get();
  }

  Owned<cudaGraph_t> record(const std::function<void()>& work) {
    check(cudaStreamBeginCapture(queue(), cudaStreamCaptureModeThreadLocal), "record a graph");
    cudaGraph_t recording = nullptr;
    try {
      work();
    } catch (...) {  // the stream is useless until the capture ends
      if (cudaStreamEndCapture(queue(), &recording) == cudaSuccess) cudaGraphDestroy(recording);
      throw;
    }
    check(cudaStreamEndCapture(queue(), &recording), "record a graph");
    return {recording, cudaGraphDestroy};
  }

  // A dense copy of `rows` in the staging buffer.
  WeightMatrix stage(const WeightMatrix& rows) {
    const int64_t row_values = value_bytes(rows.format, rows.columns);
    const int64_t row_scales = scale_bytes(rows.format, rows.columns);
    const std::vector<float> fp8_scales = dense_fp8_scales(rows);
    std::byte* values = staging_.get() + fp8_scales.size() * sizeof(float);
    std::byte* scales = values + rows.rows * row_values;
    if (!fp8_scales.empty()) upload(staging_.get(), fp8_scales.data(), values - staging_.get());
    upload_rows(values, rows.values, rows.row_stride, row_values, rows.rows);
    if (row_scales > 0) upload_rows(scales, rows.scales, rows.scale_row_stride, row_scales, rows.rows);
    WeightMatrix staged = WeightMatrix::dense(rows.name, rows.format, rows.rows, rows.columns, values,
                                              reinterpret_cast<const uint8_t*>(scales), rows.global_scale);
    staged.fp8_scales = {.data = staging_.get(), .scales_per_row = fp8_scales_per_row(rows)};
    return staged;
  }

  void upload_rows(void* target, const void* source, int64_t stride, int64_t row_bytes, int64_t rows) {
    queue_copy({target, source, row_bytes, rows, row_bytes, stride});
  }

  int ordinal_ = current_gpu();
  DeviceDescription description_;
  Owned<cudaStream_t> stream_ = create_stream();
  std::optional<Aside> aside_;
  Buffer staging_;
};

}  // namespace

std::unique_ptr<Device> open_device(const std::optional<DeviceDescription>& stand_in) {
  return std::make_unique<CudaDevice>(stand_in ? *stand_in : describe_current_gpu());
}

}  // namespace nybble::cuda
