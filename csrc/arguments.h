// Checked pointers into the tensors and NumPy arrays that Python passes.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <type_traits>

namespace simkernels {

namespace py = pybind11;

using Shape = std::initializer_list<int64_t>;

inline void require(bool holds, const char* message) {
  if (!holds) throw py::value_error(message);
}

// The names that tensors are read through. They live as long as the interpreter.
struct Torch {
  py::handle tensor, float32, float64, int32, boolean;
  py::handle shape, dtype, is_cpu, is_contiguous, is_neg, data_ptr;

  void load() {
    const auto member = [](const char* name) {
      return py::object(py::module_::import("torch").attr(name)).release();
    };
    const auto name = PyUnicode_InternFromString;
    *this = {member("Tensor"),      member("float32"), member("float64"), member("int32"),
             member("bool"),        name("shape"),     name("dtype"),     name("is_cpu"),
             name("is_contiguous"), name("is_neg"),    name("data_ptr")};
  }

  template <class T>
  py::handle dtype_of() const {
    if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? float32 : float64;
    return sizeof(T) == 4 ? int32 : boolean;
  }
};

inline Torch torch;

// A torch.Tensor, or None. Asking for its attributes is several times quicker than numpy(), which
// goes through torch's dispatcher.
struct Tensor {
  py::handle object;

  explicit operator bool() const { return !object.is_none(); }

  py::tuple sizes() const {
    require(py::isinstance(object, torch.tensor), "expected a tensor");
    return object.attr(torch.shape);
  }

  int64_t shape(size_t axis) const { return sizes()[axis].cast<int64_t>(); }
};

template <class T>
T* entries(Tensor tensor, Shape shape) {
  const py::tuple sizes = tensor.sizes();
  const py::handle object = tensor.object;
  require(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(),
                     [](int64_t size, py::handle found) { return size == found.cast<int64_t>(); }),
          "a tensor has the wrong shape");
  require(py::getattr(object, torch.dtype).is(torch.dtype_of<T>()), "a tensor has the wrong dtype");
  require(object.attr(torch.is_cpu).cast<bool>() &&
              object.attr(torch.is_contiguous)().cast<bool>() &&
              !object.attr(torch.is_neg)().cast<bool>(),
          "a tensor is not plain contiguous memory on the CPU");
  const auto address = object.attr(torch.data_ptr)().cast<uintptr_t>();
  const bool is_empty = std::count(shape.begin(), shape.end(), 0);
  require(is_empty || (address && address % alignof(T) == 0), "a tensor has no aligned storage");
  return reinterpret_cast<T*>(address);
}

template <class T>
T* optional(Tensor tensor, Shape shape) {
  return tensor ? entries<T>(tensor, shape) : nullptr;
}

template <class T>
const T* entries(const py::array& array, Shape shape) {
  require(py::isinstance<py::array_t<T, py::array::c_style>>(array) &&
              reinterpret_cast<uintptr_t>(array.data()) % alignof(T) == 0,
          "an array has the wrong dtype, or is not contiguous and aligned");
  require(std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim()),
          "an array has the wrong shape");
  return static_cast<const T*>(array.data());
}

}  // namespace simkernels

template <>
struct pybind11::detail::type_caster<simkernels::Tensor> {
  PYBIND11_TYPE_CASTER(simkernels::Tensor, const_name("torch.Tensor"));
  bool load(handle source, bool) {
    value.object = source;
    return true;
  }
};
