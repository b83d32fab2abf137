// Runs the baseline kernels for check_arm.py, in place of the Python bindings.
//
// Both processes map one file. A request is its first words: the kernel's place in Kernels, whether
// it is float64, the number of threads, and then each argument. A byte on stdin starts it.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <tuple>
#include <vector>

#include "problem.h"

using namespace simkernels;

static int64_t* request;

static const Host kHost{
    [](int64_t begin, int64_t end, int64_t, void (*work)(int64_t, int64_t, void*), void* job) {
      std::vector<std::thread> threads;
      for (int64_t i = begin; i < end; ++i) threads.emplace_back(work, i, i + 1, job);
      for (std::thread& thread : threads) thread.join();
      return 0;
    },
    [](uint32_t* threads) { return *threads = request[2], 0; }, [] {}};

template <class Argument>
Argument take(const int64_t*& words) {
  Argument argument;
  std::memcpy(static_cast<void*>(&argument), words, sizeof argument);
  words += (sizeof argument + 7) / 8;
  return argument;
}

template <class Result, class... Arguments>
double run(Result (*kernel)(Team, Arguments...)) {
  Call call(kHost);
  const int64_t* words = request + 3;
  const std::tuple<Team, Arguments...> arguments{Team(call), take<Arguments>(words)...};
  if constexpr (std::is_void_v<Result>) {
    return std::apply(kernel, arguments), 0;
  } else {
    return std::apply(kernel, arguments);
  }
}

template <class T>
double run(const Kernels<T>& kernels) {
  const auto [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o] = kernels;
  double result = 0;
  int place = 0;
  const auto run_chosen = [&](auto... all) {
    ((place++ == request[0] && (result = run(all))), ...);
  };
  run_chosen(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o);
  return result;
}

int main(int, char** argv) {
  const int file = open(argv[1], O_RDWR);
  request = static_cast<int64_t*>(
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  if (request == MAP_FAILED || write(1, &request, 8) != 8) return 1;
  for (char start; read(0, &start, 1) == 1;) {
    const double result = request[1] ? run(kBaseline.f64) : run(kBaseline.f32);
    if (write(1, &result, 8) != 8) return 1;
  }
}
