#include <cuda_runtime_api.h>

#include <cstdlib>
#include <future>
#include <thread>

#include "nybble/backends/cuda/discovery.h"
#include "nybble/core/error.h"
#include "nybble/parallel/communicator.h"
#include "nybble/parallel/nccl.h"

namespace nybble {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};

void check_cuda(cudaError_t status, std::string_view action) {
  require(status == cudaSuccess, "CUDA could not ", action, ": ", cudaGetErrorString(status));
}

// NCCL waits for ever for a rank that has died, so it waits on a thread that can be left behind.
Nccl::Handle join_ranks(const Nccl& nccl, Group& group, int gpu) {
  // All ranks are on this machine, and NCCL would listen for them on an interface that others can reach.
  setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
  Nccl::Id id{};
  if (group.leads()) nccl.check(nccl.get_unique_id(&id), "start");
  group.broadcast(std::as_writable_bytes(std::span(id.bytes)));
  std::packaged_task<Nccl::Handle()> join([nccl, id, gpu, rank = group.rank(), ranks = group.ranks()] {
    use_gpu(gpu);
    Nccl::Handle handle = nullptr;
    nccl.check(nccl.init_rank(&handle, ranks, id, rank), "connect the GPUs");
    return handle;
  });
  std::future<Nccl::Handle> joined = join.get_future();
  std::thread(std::move(join)).detach();
  while (joined.wait_for(kPollInterval) != std::future_status::ready) group.check();
  return joined.get();
}

// A GPU with no peers.
class LoneGpu : public Communicator {
 public:
  explicit LoneGpu(Device& device) : device_(&device) {}

  void clear(const MatrixView& values) final {
    const int64_t element = size_of(values.dtype);
    check_cuda(cudaMemset2DAsync(values.data, values.row_stride * element, 0, values.columns * element,
                                 values.rows, stream()),
               "clear memory");
  }
  void sum(const MatrixView& /*values*/) override {}
  void broadcast(std::span<std::byte> /*bytes*/) override {}

 protected:
  [[nodiscard]] cudaStream_t stream() const { return static_cast<cudaStream_t>(device_->stream()); }

 private:
  Device* device_;
};

class NcclCommunicator final : public LoneGpu {
 public:
  NcclCommunicator(Device& device, Group& group)
      : LoneGpu(device),
        group_(&group),
        nccl_(group.nccl_library()),
        gpu_(cuda::current_gpu()),
        handle_(join_ranks(nccl_, group, gpu_)),
        watcher_([this](const std::stop_token& destroyed) { watch(destroyed); }) {}

  void sum(const MatrixView& values) override {
    const int type = values.dtype == DType::kFloat32 ? Nccl::kFloat32 : Nccl::kBFloat16;
    call([&] {
      return nccl_.all_reduce(values.data, values.data, values.rows * values.row_stride, type, Nccl::kSum,
                              handle_, stream());
    });
  }

  void broadcast(std::span<std::byte> bytes) override {
    call([&] {
      return nccl_.broadcast(bytes.data(), bytes.data(), bytes.size(), Nccl::kInt8, 0, handle_, stream());
    });
  }

 private:
  template <class Call>
  void call(const Call& collective) {
    const std::lock_guard lock(in_call_);
    group_->check();  // the handle may be gone
    const Nccl::Status status = collective();
    group_->check();
    nccl_.check(status, "queue an exchange");
  }

  // A kernel that waits for a lost rank ends only when the handle is aborted. That then waits in turn for
  // the graphs to be destroyed, so it needs a thread of its own.
  void watch(const std::stop_token& destroyed) {
    while (!destroyed.stop_requested() && !group_->ending().stop_requested()) {
      Nccl::Status status = Nccl::kSuccess;
      nccl_.get_async_error(handle_, &status);
      if (status != Nccl::kSuccess && status != Nccl::kInProgress)
        group_->end(nccl_.describe(status, "reach another rank"));
      std::this_thread::sleep_for(kPollInterval);
    }
    // A call that is still there after this long waits for a connection, which only the abort ends.
    // The lock is not kept: a later call must fail, and not wait behind an abort that waits for the graphs.
    if (in_call_.try_lock_for(std::chrono::seconds(1))) in_call_.unlock();
    cudaSetDevice(gpu_);
    nccl_.abort(handle_);
  }

  Group* group_;
  Nccl nccl_;
  int gpu_;
  Nccl::Handle handle_;
  std::timed_mutex in_call_;
  std::jthread watcher_;  // last, because it starts at once
};

}  // namespace

std::unique_ptr<Communicator> connect_gpus(Device& device, Group& group) {
  if (group.ranks() == 1) return std::make_unique<LoneGpu>(device);
  return std::make_unique<NcclCommunicator>(device, group);
}

std::vector<int> choose_gpus(int count) {
  const int first = cuda::current_gpu();
  int visible = 0;
  check_cuda(cudaGetDeviceCount(&visible), "count the GPUs");
  require(count <= visible, "tensor_parallel_size is ", count, ", but this process sees only ", visible,
          visible == 1 ? " GPU" : " GPUs", "; check CUDA_VISIBLE_DEVICES");
  std::vector<int> ordinals(count);
  for (int rank = 0; rank < count; ++rank) ordinals[rank] = (first + rank) % visible;
  return ordinals;
}

void use_gpu(int ordinal) { check_cuda(cudaSetDevice(ordinal), "select the GPU"); }

}  // namespace nybble
