// Checked pointers into the tensors and NumPy arrays that Python passes.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <type_traits>

namespace simkernels {

namespace py = pybind11;

using Shape = std::initializer_list<int64_t>;

inline void require(bool holds, const char* message) {
  if (!holds) throw py::value_error(message);
}

// The names that tensors are read through. They live as long as the interpreter.
struct Torch {
  py::handle tensor, float32, float64, bfloat16, int32;
  py::handle shape, dtype, is_cpu, is_contiguous, is_neg, data_ptr;

  void load() {
    const auto member = [](const char* name) {
      return py::object(py::module_::import("torch").attr(name)).release();
    };
    const auto name = PyUnicode_InternFromString;
    *this = {member("Tensor"),      member("float32"), member("float64"), member("bfloat16"),
             member("int32"),       name("shape"),     name("dtype"),     name("is_cpu"),
             name("is_contiguous"), name("is_neg"),    name("data_ptr")};
  }

  template <class T>
  py::handle dtype_of() const {
    if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? float32 : float64;
    return sizeof(T) == 2 ? bfloat16 : int32;
  }
};

inline Torch torch;

template <class T>
const T* entries(const py::array& array, Shape shape) {
  require(py::isinstance<py::array_t<T, py::array::c_style>>(array) &&
              reinterpret_cast<uintptr_t>(array.data()) % alignof(T) == 0,
          "an array has the wrong dtype, or is not contiguous and aligned");
  require(std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim()),
          "an array has the wrong shape");
  return static_cast<const T*>(array.data());
}

template <class T>
T* output(const py::array& array, Shape shape) {
  require(array.writeable(), "an array is read-only");
  return const_cast<T*>(entries<T>(array, shape));
}

// A plain contiguous torch.Tensor on the CPU, or None. Asking for its attributes is several times
// quicker than numpy(), which goes through torch's dispatcher.
struct Tensor {
  py::handle dtype;
  uintptr_t address = 0;
  size_t axes = 0;
  std::array<int64_t, 3> sizes{};

  explicit operator bool() const { return bool(dtype); }

  void load(py::handle object) {
    if (object.is_none()) return;
    require(PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor.ptr())),
            "expected a tensor");
    const auto call = [&](py::handle name) {
      PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
      if (!result) throw py::error_already_set();
      return py::reinterpret_steal<py::object>(result);
    };
    require(py::getattr(object, torch.is_cpu).ptr() == Py_True &&
                call(torch.is_contiguous).ptr() == Py_True && call(torch.is_neg).ptr() == Py_False,
            "a tensor is not plain contiguous memory on the CPU");
    const py::tuple shape = py::getattr(object, torch.shape);
    require(shape.size() <= sizes.size(), "a tensor has the wrong shape");
    for (const py::handle size : shape) sizes[axes++] = size.cast<int64_t>();
    dtype = py::getattr(object, torch.dtype);  // torch keeps each dtype alive
    address = call(torch.data_ptr).cast<uintptr_t>();
  }

  int64_t shape(size_t axis) const {
    require(axis < axes, "a tensor has the wrong shape");
    return sizes[axis];
  }
};

template <class T>
T* entries(const Tensor& tensor, Shape shape) {
  require(bool(tensor), "expected a tensor");
  require(std::equal(shape.begin(), shape.end(), tensor.sizes.begin(),
                     tensor.sizes.begin() + tensor.axes),
          "a tensor has the wrong shape");
  require(tensor.dtype.is(torch.dtype_of<T>()), "a tensor has the wrong dtype");
  const bool is_empty = std::count(shape.begin(), shape.end(), 0);
  require(is_empty || (tensor.address && tensor.address % alignof(T) == 0),
          "a tensor has no aligned storage");
  return reinterpret_cast<T*>(tensor.address);
}

template <class T>
T* optional(const Tensor& tensor, Shape shape) {
  return tensor ? entries<T>(tensor, shape) : nullptr;
}

}  // namespace simkernels

template <>
struct pybind11::detail::type_caster<simkernels::Tensor> {
  PYBIND11_TYPE_CASTER(simkernels::Tensor, const_name("torch.Tensor"));
  bool load(handle source, bool) {
    value.load(source);
    return true;
  }
};
