// What a driver supplies: memory, pinned memory, one stream, events and a generator.
#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

namespace stand_in {

using at::Tensor;
using Lock = std::lock_guard<std::recursive_mutex>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kPoison = 0xff;  // NaN in every floating-point type
constexpr int kMostDevices = 8;

// State that tensors may outlive at exit is never destroyed.
inline auto& mutex = *new std::recursive_mutex;
inline thread_local c10::DeviceIndex current_index = 0;
inline std::atomic<pid_t> started_in{0};

inline bool is_in_bad_fork() { return started_in && started_in != getpid(); }

inline void start() {
  TORCH_CHECK(!is_in_bad_fork(), "Cannot re-initialize the stand-in device in a forked process");
  started_in = getpid();
}

// Memory

inline int64_t allocated = 0, peak_allocated = 0, limit = INT64_MAX;

struct DeviceAllocator : at::Allocator {
  static constexpr size_t kHeader = 64;  // holds the size, and keeps the data aligned

  static void release(void* block) {
    if (!block) return;
    if (!is_in_bad_fork()) {  // where another thread may have held the lock
      Lock lock(mutex);
      allocated -= *static_cast<int64_t*>(block);
    }
    std::free(block);
  }

  at::DataPtr allocate(size_t bytes) override {
    start();
    at::Device device(kType, current_index);
    if (!bytes) return {nullptr, nullptr, release, device};
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + static_cast<int64_t>(bytes) <= limit,
                     "The stand-in device is out of memory");
    auto* block = static_cast<char*>(std::aligned_alloc(kHeader, (bytes / kHeader + 2) * kHeader));
    TORCH_CHECK(block, "The stand-in device is out of memory");
    *reinterpret_cast<int64_t*>(block) = bytes;
    std::memset(block + kHeader, kPoison, bytes);
    Lock lock(mutex);
    peak_allocated = std::max<int64_t>(peak_allocated, allocated += bytes);
    return {block + kHeader, block, release, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

inline auto& pinned_blocks = *new std::map<const char*, size_t>;

struct PinnedAllocator : DeviceAllocator {
  static void release(void* block) {
    if (!is_in_bad_fork()) {
      Lock lock(mutex);
      pinned_blocks.erase(static_cast<char*>(block));
    }
    std::free(block);
  }

  at::DataPtr allocate(size_t bytes) override {
    start();
    void* block = std::aligned_alloc(kHeader, (bytes / kHeader + 1) * kHeader);
    Lock lock(mutex);
    pinned_blocks[static_cast<char*>(block)] = bytes;
    return {block, block, release, at::Device(at::kCPU)};
  }
};

inline auto& device_allocator = *new DeviceAllocator;
inline auto& pinned_allocator = *new PinnedAllocator;

inline bool is_pinned(const void* data) {
  if (is_in_bad_fork()) return false;
  Lock lock(mutex);
  auto* address = static_cast<const char*>(data);
  auto after = pinned_blocks.upper_bound(address);
  return after != pinned_blocks.begin() && address < (--after)->first + after->second;
}

// The stream. Kernels run at once, but the host is told that the device lags behind: a copy to
// pinned memory arrives only when the host waits, or asks about a later event for the second time.

struct CopyToHost {
  int64_t ticket;
  Tensor target, values;
};

struct Event {
  int64_t ticket;
  bool was_queried;
};

inline int64_t issued = 0, completed = 0, host_waits = 0;
inline auto& copies = *new std::deque<CopyToHost>;

inline void complete(int64_t ticket) {
  Lock lock(mutex);
  completed = std::max(completed, ticket);
  for (; !copies.empty() && copies.front().ticket <= completed; copies.pop_front()) {
    auto& copy = copies.front();
    std::memcpy(copy.target.data_ptr(), copy.values.data_ptr(), copy.target.nbytes());
  }
}

inline void wait_until(int64_t ticket) {
  Lock lock(mutex);
  ++host_waits;
  complete(ticket);
}

inline void synchronize() {
  Lock lock(mutex);
  wait_until(issued);
}

// `target` is pinned and dense.
inline void copy_later(const Tensor& target, const Tensor& source) {
  Tensor values = at::empty_like(target, target.options().pinned_memory(false)).copy_(source);
  std::memset(target.data_ptr(), kPoison, target.nbytes());
  Lock lock(mutex);
  copies.push_back({++issued, target, values});
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kMostDevices; }
  c10::Device getDevice() const override { return {kType, current_index}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void synchronizeStream(const c10::Stream&) const override { synchronize(); }
  void synchronizeDevice(const c10::DeviceIndex) const override { synchronize(); }

  void record(void** event, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag)
      const override {
    Lock lock(mutex);
    delete static_cast<Event*>(*event);
    *event = new Event{++issued, false};
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* pointer) const override {
    auto* event = static_cast<Event*>(pointer);
    if (!event) return true;
    Lock lock(mutex);
    if (std::exchange(event->was_queried, true)) complete(event->ticket);
    return event->ticket <= completed;
  }
  void synchronizeEvent(void* pointer) const override {
    auto* event = static_cast<Event*>(pointer);
    Lock lock(mutex);
    if (event && event->ticket > completed) wait_until(event->ticket);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return started_in; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    auto fresh = device_allocator.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) {
      std::memcpy(fresh.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(bytes);
  }
};

// Random numbers

inline auto& generator = *new at::Generator(at::detail::createCPUGenerator());

// While one exists, the CPU's kernels draw from the device's generator.
struct DrawingOnDevice {
  DrawingOnDevice() { exchange(); }
  ~DrawingOnDevice() { exchange(); }

  static void exchange() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  }
};

}  // namespace stand_in
