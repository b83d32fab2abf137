#include "threads.h"

#include <algorithm>
#include <exception>
#include <stdexcept>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace simkernels {
namespace {

// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 1e5;
constexpr auto kSignalInterval = std::chrono::milliseconds(50);

// Products of tiny similarities would be denormal, and x86 takes a slow path for those.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

// Ends a thread's task once another has failed. It never leaves Job::work.
struct Abandoned {};

void poll(Call& call) {
  if (call.failed) throw Abandoned{};
  if (std::this_thread::get_id() != call.caller) return;
  const auto now = std::chrono::steady_clock::now();
  if (now - call.last_signal_check < kSignalInterval) return;
  call.last_signal_check = now;
  call.host.check_signals();
}

struct Job {
  Call& call;
  int64_t count;
  const void* context;
  void (*task)(const void*, int64_t, int);
  std::atomic<int64_t> next{0};
  std::exception_ptr error{};

  // No exception may cross torch's C interface, so the first one is kept for the caller.
  static void work(int64_t worker, int64_t, void* self) {
    Job& job = *static_cast<Job*>(self);
    [[maybe_unused]] FlushDenormals flush;
    try {
      for (int64_t index; (index = job.next++) < job.count;) {
        job.task(job.context, index, static_cast<int>(worker));
        poll(job.call);
      }
    } catch (...) {
      if (!job.call.failed.exchange(true)) job.error = std::current_exception();
    }
  }
};

}  // namespace

Team::Team(Call& call) : call_(&call) {
  uint32_t threads = 1;
  call.host.get_num_threads(&threads);
  size_ = std::max<int>(1, threads);
}

Team Team::at_most(double threads) const {
  return Team(call_, static_cast<int>(std::clamp<double>(threads, 1, size_)));
}

Team Team::for_work(double multiply_adds) const { return at_most(multiply_adds / kWorkPerThread); }

void Team::run(int64_t count, const void* context, void (*task)(const void*, int64_t, int)) const {
  const int64_t workers = std::min<int64_t>(size_, count);
  if (workers <= 1) {
    [[maybe_unused]] FlushDenormals flush;
    for (int64_t index = 0; index < count; ++index) {
      task(context, index, 0);
      if (count > 1) stop_if_asked();
    }
    return;
  }
  Job job{*call_, count, context, task};
  if (call_->host.parallel_for(0, workers, 1, Job::work, &job) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
  if (job.error) std::rethrow_exception(job.error);
}

void Team::stop_if_asked() const { poll(*call_); }

void Team::wait_for(const std::atomic<int>& counter, int value) const {
  while (counter.load(std::memory_order_acquire) != value) {
    stop_if_asked();
    std::this_thread::yield();
  }
}

}  // namespace simkernels
