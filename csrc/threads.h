// Runs tasks on torch's own threads.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace simkernels {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// What the process lends to the kernels. The first two are C symbols of libtorch_cpu.
struct Host {
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  int32_t (*get_num_threads)(uint32_t*);
  void (*check_signals)();  // throws on Ctrl-C
};

// The state that the threads of one call from Python share.
struct Call {
  explicit Call(const Host& host) : host(host) {}
  const Host& host;
  const std::thread::id caller = std::this_thread::get_id();
  std::chrono::steady_clock::time_point last_signal_check = std::chrono::steady_clock::now();
  std::atomic<bool> failed{false};
};

class Team {
 public:
  explicit Team(Call& call);

  int size() const { return size_; }
  Team at_most(double threads) const;
  Team alone() const { return at_most(1); }
  // As many threads as this many multiply-adds repay.
  Team for_work(double multiply_adds) const;

  // Calls task(index, worker) for each index below `count`. Tasks start in ascending order.
  template <class Task>
  void for_each(int64_t count, const Task& task) const {
    run(count, &task, [](const void* context, int64_t index, int worker) {
      (*static_cast<const Task*>(context))(index, worker);
    });
  }

  // Calls task(run) with one run of indices for each thread, for short and even work. Steps that
  // split the same rows this way find them in their own core's cache.
  template <class Task>
  void for_runs(int64_t count, const Task& task) const {
    for_each(size_, [&](int64_t run, int) {
      task(Range{count * run / size_, count * (run + 1) / size_});
    });
  }

  // Throws on Ctrl-C, or if another thread of the call has thrown. for_each does so between tasks.
  void stop_if_asked() const;

  // Waits for an earlier task to bring `counter` to `value`.
  void wait_for(const std::atomic<int>& counter, int value) const;

 private:
  Team(Call* call, int size) : call_(call), size_(size) {}
  void run(int64_t count, const void* context, void (*task)(const void*, int64_t, int)) const;

  Call* call_;
  int size_;
};

}  // namespace simkernels
