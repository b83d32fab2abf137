// The Python bindings. Every shape, offset and index is checked here, so the kernels need not.
#include <dlfcn.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "arguments.h"
#include "problem.h"

namespace simkernels {
namespace {

Host host{};
std::atomic<const Target*> target{&kBaseline};

// Best first.
std::vector<std::pair<std::string, const Target*>> runnable_targets() {
  std::vector<std::pair<std::string, const Target*>> targets;
#if defined(__x86_64__)
#if defined(SK_EMULATE_AVX512)
  const bool avx512 = true;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#endif
  if (avx512) targets.emplace_back("avx512", &kAvx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    targets.emplace_back("avx2", &kAvx2);
  }
#endif
  targets.emplace_back("baseline", &kBaseline);
  return targets;
}

// How the chosen target multiplies bfloat16. Only tests have a use for the emulation.
std::string_view bfloat16_products() {
#if defined(__x86_64__) && !defined(SK_EMULATE_AVX512)
  if (target == &kAvx512) return __builtin_cpu_supports("avx512bf16") ? "native" : "none";
#endif
  return "emulated";
}

using Array = const py::array&;
using OptionalArray = const std::optional<py::array>&;
using MemoTuple = std::pair<Tensor, bool>;
// rows, offsets, labels, grad, scales
using BatchTuple = std::tuple<Tensor, py::array, py::array, Tensor, Tensor>;
using OptionalBatch = const std::optional<BatchTuple>&;
using PhiTuple = std::tuple<int, double, double>;

template <class T>
Rows<T> rows_of(Tensor rows, Tensor grad = {}) {
  const int64_t count = rows.shape(0), width = rows.shape(1);
  constexpr int64_t kMaxSize = 1 << 30;  // so that a row's place, with padding, fits an int32
  require(width > 0 && width < kMaxSize && count < kMaxSize,
          "rows must have a column, and fewer than 2^30 rows and columns");
  return {entries<T>(rows, {count, width}), count, width, optional<T>(grad, {count, width})};
}

template <class T>
Rows<T> rows_with_grad(Tensor rows, Tensor grad) {
  require(bool(grad), "a gradient needs a tensor to add to");
  return rows_of<T>(rows, grad);
}

Classes classes_of(Array offsets, int64_t rows) {
  const int64_t count = offsets.shape(0) - 1;
  const int64_t* data = entries<int64_t>(offsets, {count + 1});
  require(
      count >= 0 && data[0] == 0 && data[count] == rows &&
          std::adjacent_find(data, data + count + 1, std::greater_equal<>()) == data + count + 1,
      "offsets must rise from 0 to the number of rows");
  return {data, count};
}

template <class T>
Batch<T> batch_of(const BatchTuple& batch) {
  const auto& [z, offsets, labels, grad, scales] = batch;
  Rows<T> rows = rows_of<T>(z, grad);
  rows.scales = optional<T>(scales, {rows.count});
  require(!scales || (sizeof(T) == 4 && bfloat16_products() != "none"),
          "scales need float32 rows, and a processor that multiplies bfloat16");
  const Classes classes = classes_of(offsets, rows.count);
  return {rows, classes, entries<int64_t>(labels, {classes.count})};
}

// The columns that x meets: y's, or without y its own.
template <class T>
Batch<T> columns_of(const Batch<T>& x, OptionalBatch y) {
  const Batch<T> columns = y ? batch_of<T>(*y) : x;
  require(x.rows.width == columns.rows.width, "x and y differ in width");
  require(!x.rows.scales == !columns.rows.scales || !x.rows.count || !columns.rows.count,
          "only one of x and y has scales");
  return columns;
}

Phi phi_of(PhiTuple phi) {
  const auto [kind, gain, decay] = phi;
  require(kind >= 0 && kind <= int(Kind::kRbf), "unknown kind of phi");
  return {Kind(kind), gain, decay};
}

Reduction reduction_of(int reduction, Reduction first, Reduction second) {
  require(reduction == int(first) || reduction == int(second), "unsupported reduction");
  return Reduction(reduction);
}

template <class T>
Gathered<T> gathered_of(Tensor rows, OptionalArray order, Tensor inverse_lengths,
                        int64_t source_rows) {
  const int64_t count = rows_of<T>(rows).count, width = rows.shape(1);
  const int64_t* places = order ? entries<int64_t>(*order, {count}) : nullptr;
  require(order || count == source_rows, "without an order, all rows are taken");
  for (int64_t i = 0; order && i < count; ++i) {
    require(places[i] >= 0 && places[i] < source_rows, "order is out of range");
  }
  return {places, entries<T>(rows, {count, width}), optional<T>(inverse_lengths, {count}), count,
          width};
}

template <class T>
Table<T> table_of(Rows<T> rows, Classes classes, int reduction, int64_t start, Tensor values,
                  Tensor winners) {
  const int64_t size = values.shape(1);
  require(reduction >= 0 && reduction <= int(Reduction::kLogSumExp), "unknown reduction");
  require(start >= 0 && start <= rows.count - size, "the panel is out of range");
  require(bool(winners) == (reduction == int(Reduction::kMax)), "only a maximum has winners");
  return {{start, start + size},
          entries<T>(values, {classes.count, size}),
          optional<int32_t>(winners, {classes.count, size})};
}

template <class T>
Memo<T> memo_of(MemoTuple memo, int64_t rows, bool is_square = true) {
  require(!memo.first || is_square, "only a pass over all pairs of one side can use a memo");
  return {optional<T>(memo.first, {rows, rows}), memo.second};
}

PerClass per_class(py::handle weights, Classes classes) {
  if (!py::isinstance<py::array>(weights)) return {nullptr, weights.cast<double>()};
  return {entries<double>(py::reinterpret_borrow<py::array>(weights), {classes.count}), 0};
}

struct WithoutGil {
  PyThreadState* const thread = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(thread); }
};

struct WithGil {
  WithGil() { PyEval_RestoreThread(PyGILState_GetThisThreadState()); }
  ~WithGil() { PyEval_SaveThread(); }
};

// Calls the chosen target's kernel without the GIL.
template <class T, class Kernel, class... Arguments>
auto call(Kernel Kernels<T>::* kernel, Arguments... arguments) {
  require(host.parallel_for, "connect() has not been called");
  const Target& chosen = *target;
  const Kernels<T>& kernels = std::get<const Kernels<T>&>(std::tie(chosen.f32, chosen.f64));
  const WithoutGil released;
  Call state(host);
  return (kernels.*kernel)(Team(state), arguments...);
}

template <class T>
void bind(py::module_ module) {
  using K = Kernels<T>;
  module.def("gather", [](Tensor z, OptionalArray order, Tensor rows, Tensor inverse_lengths,
                          Tensor zeros) {
    const Gathered<T> gathered = gathered_of<T>(rows, order, inverse_lengths, z.shape(0));
    const Shape shape = {z.shape(0), gathered.width};
    T* to_clear = optional<T>(zeros, {gathered.count, gathered.width});
    return z.dtype.is(torch.bfloat16)
               ? call(&K::gather_bfloat16, entries<Bfloat16>(z, shape), gathered, to_clear)
               : call(&K::gather, entries<T>(z, shape), gathered, to_clear);
  });
  module.def("scatter", [](Tensor grad, Tensor scale, OptionalArray order, Tensor rows,
                           Tensor inverse_lengths, Tensor out) {
    const Gathered<T> gathered = gathered_of<T>(rows, order, inverse_lengths, out.shape(0));
    call(&K::scatter, entries<T>(grad, {gathered.count, gathered.width}), *entries<T>(scale, {}),
         gathered, entries<T>(out, {out.shape(0), gathered.width}));
  });
  module.def("pairwise", [](Tensor x, Tensor y, PhiTuple phi, Tensor values) {
    const Rows<T> first = rows_of<T>(x), second = y ? rows_of<T>(y) : first;
    require(first.width == second.width, "x and y differ in width");
    call(&K::pairwise, first, y ? &second : nullptr, phi_of(phi),
         entries<T>(values, {first.count, second.count}));
  });
  module.def("pairwise_grad", [](Tensor x, Tensor y, PhiTuple phi, Tensor values, Tensor upstream,
                                 Tensor x_grad, Tensor y_grad) {
    const Rows<T> first = rows_with_grad<T>(x, x_grad);
    const Rows<T> second = y ? rows_with_grad<T>(y, y_grad) : first;
    require(first.width == second.width, "x and y differ in width");
    call(&K::pairwise_grad, first, y ? &second : nullptr, phi_of(phi),
         entries<T>(values, {first.count, second.count}),
         entries<T>(upstream, {first.count, second.count}));
  });
  module.def("row_reduce", [](Tensor z, Array offsets, PhiTuple phi, int reduction, MemoTuple memo,
                              Tensor values) {
    const Rows<T> rows = rows_of<T>(z);
    call(&K::row_reduce, rows, classes_of(offsets, rows.count), phi_of(phi),
         reduction_of(reduction, Reduction::kSum, Reduction::kLogSumExp),
         memo_of<T>(memo, rows.count), entries<T>(values, {2, rows.count}));
  });
  module.def("row_reduce_grad", [](Tensor z, Array offsets, PhiTuple phi, int reduction,
                                   MemoTuple memo, Tensor values, Tensor upstream, Tensor grad) {
    const Rows<T> rows = rows_with_grad<T>(z, grad);
    call(&K::row_reduce_grad, rows, classes_of(offsets, rows.count), phi_of(phi),
         reduction_of(reduction, Reduction::kSum, Reduction::kLogSumExp),
         memo_of<T>(memo, rows.count), entries<T>(values, {2, rows.count}),
         entries<T>(upstream, {2, rows.count}));
  });
  module.def(
      "class_reduce", [](const BatchTuple& first, OptionalBatch second, PhiTuple phi, int reduction,
                         MemoTuple memo, int64_t start, Tensor values, Tensor winners) {
        const Batch<T> x = batch_of<T>(first), y = columns_of(x, second);
        const Table<T> table = table_of(x.rows, y.classes, reduction, start, values, winners);
        call(&K::class_reduce, x.rows, second ? &y.rows : nullptr, y.classes, phi_of(phi),
             Reduction(reduction),
             memo_of<T>(memo, x.rows.count, !second && table.panel.size() == x.rows.count), table);
      });
  module.def("class_reduce_grad", [](const BatchTuple& first, OptionalBatch second, PhiTuple phi,
                                     int reduction, MemoTuple memo, int64_t start, Tensor values,
                                     Tensor winners, Tensor upstream) {
    const Batch<T> x = batch_of<T>(first), y = columns_of(x, second);
    const Table<T> table = table_of(x.rows, y.classes, reduction, start, values, winners);
    call(&K::class_reduce_grad, x.rows, second ? &y.rows : nullptr, y.classes, phi_of(phi),
         Reduction(reduction),
         memo_of<T>(memo, x.rows.count, !second && table.panel.size() == x.rows.count), table,
         entries<T>(upstream, {y.classes.count, table.panel.size()}));
  });
  module.def("weighted_total", [](const BatchTuple& first, OptionalBatch second, PhiTuple phi,
                                  int reduction, py::handle own, py::handle row, py::handle column,
                                  bool with_self) {
    const Batch<T> x = batch_of<T>(first), y = columns_of(x, second);
    const PairWeights weights{per_class(own, x.classes), per_class(row, x.classes),
                              per_class(column, y.classes), with_self};
    const bool is_sum = reduction_of(reduction, Reduction::kSum,
                                     second ? Reduction::kSum : Reduction::kMax) == Reduction::kSum;
    if (second) return call(&K::cross_total, x, y, phi_of(phi), weights);
    return call(is_sum ? &K::sum_total : &K::max_total, x.rows, x.classes, phi_of(phi), weights);
  });
  module.def(
      "contrast", [](const BatchTuple& rows, const std::vector<std::optional<BatchTuple>>& columns,
                     double gain, bool mirrored, Tensor weights, Tensor terms) {
        const Batch<T> x = batch_of<T>(rows);
        require(!mirrored || (!columns.empty() && columns[0]), "only another side can be mirrored");
        std::vector<Batch<T>> batches(columns.size());
        std::vector<const Batch<T>*> sides(columns.size());
        for (size_t s = 0; s < columns.size(); ++s) {
          batches[s] = columns_of(x, columns[s]);
          if (columns[s]) sides[s] = &batches[s];
        }
        const int64_t count = x.rows.count + (mirrored ? batches[0].rows.count : 0);
        call(&K::contrast, x, Columns<T>{sides.data(), int64_t(sides.size())}, gain, mirrored,
             optional<T>(weights, {count}), entries<T>(terms, {count}));
      });
  module.def("ragged_logdet", [](Tensor z, Array offsets, PhiTuple phi,
                                 std::tuple<double, double, double, bool> factoring, Tensor logdets,
                                 Tensor grad) {
    const Rows<T> rows = rows_of<T>(z, grad);
    const Classes classes = classes_of(offsets, rows.count);
    const auto [jitter, weight, min_pivot, of_covariance] = factoring;
    call(&K::ragged_logdet, rows, classes, phi_of(phi),
         Factoring{jitter, weight, min_pivot, of_covariance}, entries<T>(logdets, {classes.count}));
  });
  module.def(
      "cholesky_logdet", [](Tensor matrices, double min_pivot, Tensor logdets, Tensor inverses) {
        const int64_t count = matrices.shape(0), size = matrices.shape(1);
        call(&K::cholesky_logdet, entries<T>(matrices, {count, size, size}), count, size, min_pivot,
             entries<T>(logdets, {count}), optional<T>(inverses, {count, size, size}));
      });
}

template <class T>
void bind_selection(py::module_ module) {
  using K = Kernels<T>;
  static constexpr auto sides = [](Tensor x, Tensor y) {
    require(x.shape(1) == y.shape(1), "x and y differ in width");
    return std::pair{rows_of<T>(x), rows_of<T>(y)};
  };
  module.def("pairwise_streamed", [](Tensor x, Tensor y, PhiTuple phi, Tensor values) {
    const auto [first, second] = sides(x, y);
    call(&K::pairwise_streamed, first, second, phi_of(phi),
         entries<T>(values, {first.count, second.count}));
  });
  module.def("excess_sums", [](Tensor x, Tensor y, PhiTuple phi, Array low, Array high,
                               bool mirrored, Array sums) {
    const auto [first, second] = sides(x, y);
    const int64_t bounded = first.count + mirrored * second.count;
    const Bounds bounds{entries<double>(low, {bounded}), entries<double>(high, {bounded})};
    call(&K::excess_sums, first, second, phi_of(phi), bounds, mirrored,
         output<double>(sums, {mirrored * first.count + second.count}));
  });
  py::class_<PairList<T>> list_class(module, "PairList");
  list_class.def(py::init([](int32_t rows, int32_t columns, int32_t pairs) {
    require(rows >= 0 && columns >= 0 && pairs >= 0, "a list's sizes cannot be negative");
    const int64_t capacity = pairs ? pairs / kChunkPairs + int64_t(rows) : 0;
    // Without `()` these are not written, so they take memory only as they fill.
    return PairList<T>{std::make_unique<Chain[]>(rows),
                       std::unique_ptr<Chunk<T>[]>(new Chunk<T>[capacity]),
                       std::unique_ptr<int32_t[]>(new int32_t[capacity]),
                       rows,
                       columns,
                       capacity,
                       0,
                       capacity > 0};
  }));
  list_class.def_readonly("is_whole", &PairList<T>::is_whole);
  list_class.def(
      "survey", [](PairList<T>& list, Tensor x, Tensor y, PhiTuple phi, int64_t begin, int64_t end,
                   std::tuple<py::array, py::array, py::array, py::array> bands, Array sums) {
        const auto [first, second] = sides(x, y);
        require(first.count == list.rows && second.count == list.columns,
                "the list is of other rows");
        require(0 <= begin && begin <= end && end <= first.count, "the rows are out of range");
        const auto& [starts, levels, low, high] = bands;
        const int64_t count = levels.shape(0), level_count = sums.shape(0);
        const Classes runs = classes_of(starts, count);
        const int64_t* places = entries<int64_t>(levels, {count});
        require(runs.count == first.count && level_count > 0, "each row needs a band");
        for (int64_t b = 0; b < count; ++b) {
          require(places[b] >= 0 && places[b] < level_count, "a level is out of range");
        }
        const Bounds bounds{entries<double>(low, {count}), entries<double>(high, {count})};
        call(&K::survey, first, second, phi_of(phi), Range{begin, end},
             Bands{runs.offsets, places, bounds, level_count},
             output<double>(sums, {level_count, second.count}), &list);
      });
  list_class.def("add_excess_sums", [](const PairList<T>& list, Array rows, Array low, Array high,
                                       Array sums) {
    const int64_t count = rows.shape(0), *places = entries<int64_t>(rows, {count});
    for (int64_t r = 0; r < count; ++r) {
      require(places[r] >= 0 && places[r] < list.rows, "a row is not in the list");
    }
    const Bounds bounds{entries<double>(low, {count}), entries<double>(high, {count})};
    call(&K::listed_excess_sums, &list, places, count, bounds,
         output<double>(sums, {list.columns}));
  });
}

void check_signals() {
  const WithGil held;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// Takes the functions from torch's library by name, so that the build needs no torch.
void connect(const std::string& torch_library) {
  void* library = dlopen(torch_library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [&](auto& function, const char* name) {
    void* address = library ? dlsym(library, name) : nullptr;
    if (!address)
      throw py::import_error(std::string(name) + " is missing: this torch is too old");
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
  };
  find(host.get_num_threads, "torch_get_num_threads");
  find(host.parallel_for, "torch_parallel_for");
  host.check_signals = check_signals;
}

}  // namespace
}  // namespace simkernels

PYBIND11_MODULE(_kernels, module) {
  using namespace simkernels;
  target = runnable_targets().front().second;
  torch.load();
  module.def("connect", connect);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& entry : runnable_targets()) names.push_back(entry.first);
    return names;
  });
  module.def("instruction_set", [] {
    for (const auto& entry : runnable_targets()) {
      if (entry.second == target) return entry.first;
    }
    return std::string();
  });
  module.def("bfloat16_products", bfloat16_products);
  module.def("select_instruction_set", [](const std::string& name) {
    for (const auto& entry : runnable_targets()) {
      if (entry.first == name) return void(target = entry.second);
    }
    throw py::value_error("this machine cannot run the instruction set '" + name + "'");
  });
  bind<float>(module.def_submodule("float32"));
  bind<double>(module.def_submodule("float64"));
  bind_selection<float>(module.attr("float32"));
  bind_selection<double>(module.attr("float64"));
}
