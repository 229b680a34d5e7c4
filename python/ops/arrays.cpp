#include "arrays.hpp"

#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>

#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit::python {

namespace nb = nanobind;

namespace {

using DlTensor = nb::dlpack::dltensor;
using DlCode = nb::dlpack::dtype_code;

constexpr std::uint32_t kDlpackMajor = 1;

// DLManagedTensorVersioned.
struct OwnedDlTensor {
  std::uint32_t major;
  std::uint32_t minor;
  void* owner;
  void (*release)(OwnedDlTensor* self);
  std::uint64_t flags;
  DlTensor tensor;
};

// NumPy's PyArrayInterface.
struct ArrayInterface {
  static constexpr int kAligned = 0x100;
  static constexpr int kNativeOrder = 0x200;
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int item_bytes;
  int flags;
  const std::intptr_t* shape;
  const std::intptr_t* byte_strides;
  void* data;
};

}  // namespace

// DLPackExchangeAPI, which is newer than the DLPack of nanobind and of the distributions.
struct ExchangeApi {
  using Report = void (*)(void* context, const char* kind, const char* message);

  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeApi* previous;
  int (*allocate)(DlTensor* prototype, OwnedDlTensor** result, void* context, Report report);
  void* export_owned;
  void* import_owned;
  int (*view)(void* object, DlTensor* result);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

namespace {

struct TypeCodes {
  DType dtype;
  DlCode dlpack;
  char numpy_kind;
  std::string_view numpy_name;  // for the types of ml_dtypes, which share a kind
};

constexpr std::array<TypeCodes, 9> kTypes = {{
    {DType::kBF16, DlCode::Bfloat, 'V', "bfloat16"},
    {DType::kF32, DlCode::Float, 'f'},
    {DType::kI32, DlCode::Int, 'i'},
    {DType::kF16, DlCode::Float, 'f'},
    {DType::kBool, DlCode::Bool, 'b'},
    {DType::kI64, DlCode::Int, 'i'},
    {DType::kU8, DlCode::UInt, 'u'},
    {DType::kF8E4M3, DlCode::Float8_E4M3FN, 'V', "float8_e4m3fn"},
    {DType::kF64, DlCode::Float, 'f'},
}};

[[noreturn]] void refuse_type(std::string_view name, nb::handle object) {
  const nb::object dtype = object.attr("dtype");
  fail(ErrorKind::kInvalidArgument, name, " has the unsupported type ",
       nb::str(nb::handle(dtype)).c_str());
}

const ExchangeApi* find_exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (api != nullptr && api->major != kDlpackMajor) api = api->previous;
  return api != nullptr && api->view != nullptr ? api : nullptr;
}

const ExchangeApi* exchange_api_of(nb::handle type) {
  static std::unordered_map<PyObject*, const ExchangeApi*> known;  // guarded by the GIL
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  // The reference keeps another type from taking the address.
  return known[type.inc_ref().ptr()] = find_exchange_api(type);
}

void check_rank(std::string_view name, int rank) {
  require(rank <= Dims::kMaxRank, name, " has ", rank, " axes, but may have ", Dims::kMaxRank);
}

Device device_of(std::string_view name, nb::dlpack::device device) {
  if (device.device_type == nb::device::cuda::value) return {DeviceKind::kCuda, device.device_id};
  require(device.device_type == nb::device::cpu::value ||
              device.device_type == nb::device::cuda_host::value,
          name, " must be on the cpu or an NVIDIA GPU");
  return {};
}

DType dtype_of(std::string_view name, nb::handle object, nb::dlpack::dtype dtype) {
  for (const TypeCodes& type : kTypes) {
    if (dtype.code == static_cast<std::uint8_t>(type.dlpack) && dtype.lanes == 1 &&
        dtype.bits == 8 * size_of(type.dtype)) {
      return type.dtype;
    }
  }
  refuse_type(name, object);
}

DType dtype_of(std::string_view name, nb::handle object, const ArrayInterface& array) {
  for (const TypeCodes& type : kTypes) {
    if (array.kind != type.numpy_kind ||
        array.item_bytes != static_cast<int>(size_of(type.dtype))) {
      continue;
    }
    if (type.numpy_name.empty() ||
        type.numpy_name == nb::str(object.attr("dtype").attr("type").attr("__name__")).c_str()) {
      return type.dtype;
    }
  }
  refuse_type(name, object);
}

bool lies_like_imaginary_parts(const Tensor& view) {
  if (!is_floating(view.dtype())) return false;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.size(axis) > 1 && view.stride(axis) % 2 != 0) return false;
  }
  return reinterpret_cast<std::uintptr_t>(view.data()) / size_of(view.dtype()) % 2 != 0;
}

// torch negates `z.conj().imag` by a flag that DLPack does not carry. Other tensors are not asked,
// since asking releases the GIL, which aborts a daemon thread's process at shutdown.
bool is_lazily_negated(nb::handle object, const Tensor& view) {
  return lies_like_imaginary_parts(view) && nb::hasattr(object, "is_neg") &&
         nb::cast<bool>(object.attr("is_neg")());
}

Array view_exchanged(std::string_view name, nb::handle object, const ExchangeApi& library) {
  DlTensor view;
  if (library.view(object.ptr(), &view) != 0) {
    const nb::python_error error;
    const std::string cause = nb::str(error.value()).c_str();
    fail(ErrorKind::kInvalidArgument, name,
         " must be a dense tensor with data: ", cause.substr(0, cause.find('\n')));
  }
  check_rank(name, view.ndim);
  Dims shape;
  Dims strides;
  for (int axis = 0; axis < view.ndim; ++axis) {
    shape.push_back(view.shape[axis]);
    strides.push_back(view.strides[axis]);
  }
  const Tensor tensor(static_cast<std::byte*>(view.data) + view.byte_offset,
                      dtype_of(name, object, view.dtype), shape, strides,
                      device_of(name, view.device));
  require(!is_lazily_negated(object, tensor), name, " is a negated view; pass its resolve_neg()");
  return {tensor, true, &library};
}

// The few steps that need torch's Python functions.
nb::object through_python(const char* function, const char* module = "attnkit._arrays") {
  return nb::module_::import_(module).attr(function);
}

Array view_without_exchange(std::string_view name, nb::handle object) {
  const nb::object view = through_python("view_of")(object);
  require(!view.is_none(), name, " must be a NumPy array or a tensor of torch 2.11 or later, got ",
          nb::inst_name(object).c_str());
  return {nb::cast<Tensor>(view)};
}

Array view_numpy(std::string_view name, nb::handle object) {
  static const nb::handle attribute = PyUnicode_InternFromString("__array_struct__");
  const nb::object capsule = nb::getattr(object, attribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), nullptr) == 0) return view_without_exchange(name, object);
  const auto& array = *static_cast<ArrayInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  const DType dtype = dtype_of(name, object, array);
  require((array.flags & ArrayInterface::kNativeOrder) != 0, name,
          " must have this machine's byte order");
  require((array.flags & ArrayInterface::kAligned) != 0, name, " must be aligned to its elements");
  check_rank(name, array.rank);
  Dims shape;
  Dims strides;
  for (int axis = 0; axis < array.rank; ++axis) {
    const std::int64_t bytes = array.shape[axis] > 1 ? array.byte_strides[axis] : array.item_bytes;
    require(bytes >= 0, name, " must not have a negative stride, as on axis ", axis);
    shape.push_back(array.shape[axis]);
    strides.push_back(bytes / array.item_bytes);
  }
  return {Tensor(array.data, dtype, shape, strides, Device{}),
          (array.flags & ArrayInterface::kWritable) != 0};
}

}  // namespace

Array view_array(std::string_view name, nb::handle object) {
  const ExchangeApi* library = exchange_api_of(object.type());
  return library != nullptr ? view_exchanged(name, object, *library) : view_numpy(name, object);
}

void* current_stream(const ExchangeApi* library, Device device) {
  if (library == nullptr) {
    return PyLong_AsVoidPtr(
        through_python("current_stream", "attnkit._devices")(to_string(device).c_str()).ptr());
  }
  void* stream = nullptr;
  if (library->current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

std::shared_ptr<void> allocate(const ExchangeApi* library, Device device, std::size_t bytes) {
  if (library == nullptr) {
    const nb::object memory = through_python("device_bytes")(device.index, bytes);
    return {PyLong_AsVoidPtr(memory.attr("data_ptr")().ptr()), [memory](void* /*data*/) {}};
  }
  auto size = static_cast<std::int64_t>(bytes);
  DlTensor prototype{.device = {nb::device::cuda::value, device.index},
                     .ndim = 1,
                     .dtype = {static_cast<std::uint8_t>(DlCode::UInt), 8, 1},
                     .shape = &size};
  std::string cause;
  const auto report = [](void* context, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(context) = message;
  };
  OwnedDlTensor* owned = nullptr;
  if (library->allocate(&prototype, &owned, &cause, report) != 0) {
    const std::string message = concat("cannot allocate a workspace of ", bytes,
                                       " bytes: ", cause.substr(0, cause.find('\n')));
    if (cause.find("out of memory") == std::string::npos) fail(ErrorKind::kDevice, message);
    PyErr_Format(through_python("allocation_error")().ptr(), "%s", message.c_str());
    throw nb::python_error();
  }
  return {static_cast<std::byte*>(owned->tensor.data) + owned->tensor.byte_offset,
          [owned](void* /*data*/) { owned->release(owned); }};
}

}  // namespace attnkit::python
