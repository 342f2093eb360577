// The stand-in's operators: the CPU's kernels, run on its memory under CUDA's rules.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "runtime.h"

namespace stand_in {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using Operator = c10::OperatorHandle;
using Stack = torch::jit::Stack;

bool is_on_device(const Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

Tensor over(c10::Storage storage, DispatchKey key, const Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// A CPU tensor on the same memory. Growing it moves it to the CPU's own.
Tensor host(const Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  start();
  if (tensor.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(
        host(tensor._indices()), host(tensor._values()), tensor.sizes(),
        tensor.options().device(at::kCPU), tensor.is_coalesced());
  }
  const auto& own = tensor.storage();
  TORCH_CHECK(own.nbytes() || !tensor.numel(), "A tensor was used after its memory was freed");
  at::DataPtr borrowed(own.mutable_data(), at::Device(at::kCPU));
  return over(
      {{}, own.nbytes(), std::move(borrowed), c10::GetAllocator(at::kCPU), true}, DispatchKey::CPU,
      tensor);
}

Tensor to_device(const Tensor& tensor) {
  if (tensor.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(
        to_device(tensor._indices()), to_device(tensor._values()), tensor.sizes(),
        tensor.options().device(kType, current_index), tensor.is_coalesced());
  }
  size_t bytes = tensor.storage().nbytes();
  c10::Storage storage({}, bytes, &device_allocator, true);
  if (bytes) std::memcpy(storage.mutable_data(), tensor.storage().data(), bytes);
  return over(std::move(storage), DispatchKey::PrivateUse1, tensor);
}

template <class Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

// One call of an operator, with its tensors seen as the CPU's.
class HostCall {
 public:
  HostCall(const Operator& op, Stack* stack) : op_(op), stack_(stack) {
    const auto& formals = op.schema().arguments();
    IValue* given = stack->data() + stack->size() - formals.size();
    for (size_t i = 0; i < formals.size(); ++i) {
      TORCH_CHECK(
          !given[i].isGenerator(), "Expected a '", c10::DeviceTypeName(kType, true),
          "' device type for generator but found 'cpu'");
      if (given[i].isDevice()) given[i] = at::Device(at::kCPU);
      given[i] = map_tensors(given[i], [&](const Tensor& t) { return enter(t, formals[i]); });
    }
  }

  void run() {
    c10::OptionalDeviceGuard guard(device_);
    op_.redispatchBoxed(DispatchKeySet(key_), stack_);
    for (auto& each : tensors_) {
      if (each.is_written) follow(each.own, each.alias);
    }
    size_t count = op_.schema().returns().size();
    for (auto result = stack_->end() - count; result != stack_->end(); ++result) {
      *result = map_tensors(*result, [&](const Tensor& t) { return leave(t); });
    }
  }

 private:
  struct Pair {
    Tensor own, alias;
    bool is_written;
  };

  Tensor enter(const Tensor& tensor, const c10::Argument& formal) {
    bool is_written = formal.alias_info() && formal.alias_info()->isWrite();
    if (tensor.is_sparse()) key_ = DispatchKey::SparseCPU;
    if (!is_on_device(tensor)) {
      bool is_fused = op_.schema().name().find("::_fused") != std::string::npos;
      bool is_scalar = !tensor.dim() && !is_written && (!is_fused || formal.name() == "lr");
      if (!is_scalar && formal.name() != "indices") refuse(tensor);
      return tensor;
    }
    if (formal.name() == "indices" && tensor.scalar_type() == at::kBool) synchronize();
    if (device_ && *device_ != tensor.device()) refuse(tensor);
    device_ = tensor.device();
    for (auto& each : tensors_) {
      if (each.own.is_same(tensor)) return each.is_written |= is_written, each.alias;
    }
    return tensors_.emplace_back(Pair{tensor, host(tensor), is_written}).alias;
  }

  Tensor leave(const Tensor& tensor) {
    for (auto& each : tensors_) {
      if (each.alias.is_same(tensor)) return each.own;
    }
    return to_device(tensor);
  }

  // A kernel may have resized its output.
  static void follow(const Tensor& own, const Tensor& alias) {
    if (own.is_sparse()) {
      own.copy_(to_device(alias), true);
      return;
    }
    if (alias.storage().data() != own.storage().data()) {
      Hooks().resizePrivateUse1Bytes(own.storage(), alias.storage().nbytes());
      std::memcpy(own.storage().mutable_data(), alias.storage().data(), own.storage().nbytes());
    }
    if (own.sizes() != alias.sizes() || own.strides() != alias.strides()) {
      own.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
    }
  }

  void refuse(const Tensor& tensor) const {
    TORCH_CHECK(
        false, "Expected all tensors to be on the same device, but found one on ", tensor.device(),
        " in ", op_.schema().name());
  }

  const Operator& op_;
  Stack* stack_;
  DispatchKey key_ = DispatchKey::CPU;
  std::optional<at::Device> device_;
  std::vector<Pair> tensors_;
};

void on_host(const Operator& op, Stack* stack) {
  // The host needs a value, or the size of the result. For `index`, only a mask hides that.
  bool waits = op.hasTag(at::Tag::data_dependent_output) ||
      (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
  if (waits) synchronize();
  std::optional<DrawingOnDevice> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
  HostCall(op, stack).run();
}

// For the CPU's kernels that never look at the data.
template <DispatchKey key>
void as_it_is(const Operator& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(key), stack);
}

// Making and copying tensors

Tensor empty(
    at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      size, &device_allocator, DispatchKeySet(DispatchKey::PrivateUse1),
      c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, &device_allocator, DispatchKeySet(DispatchKey::PrivateUse1),
      c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  if (target.is_cpu() && non_blocking && is_pinned(target.data_ptr()) &&
      target.is_non_overlapping_and_dense()) {
    copy_later(target, host(source));
    return target;
  }
  // A copy to pageable memory waits whatever was asked for.
  if (target.is_cpu() || (source.is_cpu() && !non_blocking)) synchronize();
  host(target).copy_(host(source));
  return target;
}

// With this, `Module.to` keeps its `Parameter` objects, as it does for CUDA.
bool can_take_data(const Tensor& tensor, const Tensor& other) {
  return tensor.layout() == other.layout() && !tensor.is_meta() && !other.is_meta();
}

// Autocast

template <bool lowers>
void autocast(const Operator& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard guard(DispatchKey::AutocastPrivateUse1);
  auto type = lowers ? at::autocast::get_autocast_dtype(kType) : at::kFloat;
  for (auto it = stack->end() - op.schema().arguments().size(); it != stack->end(); ++it) {
    *it = map_tensors(*it, [&](const Tensor& t) {
      bool casts = is_on_device(t) && t.is_floating_point() && t.scalar_type() != at::kDouble;
      return casts ? t.to(type) : t;
    });
  }
  op.callBoxed(stack);
}

// Collectives

// Takes the values out of a contiguous tensor, so that reading it too early gives NaN.
Tensor depart(const Tensor& tensor) {
  c10::InferenceMode normal(false);
  Tensor values = host(tensor).clone();
  std::memset(tensor.data_ptr(), kPoison, tensor.nbytes());
  return values;
}

void arrive(const Tensor& tensor, const Tensor& values) {
  TORCH_CHECK(tensor.storage().nbytes(), "A tensor was freed while its collective was in flight");
  auto* bytes = static_cast<unsigned char*>(tensor.data_ptr());
  size_t count = tensor.nbytes();
  TORCH_CHECK(
      !count || (bytes[0] == kPoison && !std::memcmp(bytes, bytes + 1, count - 1)),
      "A tensor was written while its collective was in flight");
  std::memcpy(bytes, values.data_ptr(), count);
}

// Gloo's work on copies. As with NCCL, the results may be used only after `wait`.
struct LateWork : c10d::Work {
  c10::intrusive_ptr<c10d::Work> gloo;
  std::vector<Tensor> tensors, copies;
  bool is_late = false;

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    if (!gloo) return true;
    std::exchange(gloo, {})->wait(timeout);
    for (size_t i = 0; is_late && i < tensors.size(); ++i) arrive(tensors[i], copies[i]);
    tensors.clear();
    copies.clear();
    return true;
  }

  bool isCompleted() override { return !gloo; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    IValue results(tensors);
    wait();
    future->markCompleted(results);
    return future;
  }
};

void collective(const Operator& op, Stack* stack) {
  auto work = c10::make_intrusive<LateWork>();
  work->is_late = op.schema().name() == "c10d::allreduce_";
  auto given = stack->end() - op.schema().arguments().size();
  IValue first = *given;
  for (auto it = given; it != stack->end(); ++it) {
    *it = map_tensors(*it, [&](const Tensor& t) {
      TORCH_CHECK(t.is_contiguous(), "Tensors must be contiguous");
      work->tensors.push_back(t);
      return work->copies.emplace_back(work->is_late ? depart(t) : host(t));
    });
  }
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  work->gloo = stack->back().toCustomClass<c10d::Work>();
  stack->back() = c10::intrusive_ptr<c10d::Work>(work);
  if (op.schema().returns().size() == 2) *(stack->end() - 2) = first;
  if (!work->is_late) work->gloo->wait();
}

// Registration

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
void implement(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) library.impl(name, boxed<kernel>());
}

// An operator's generic kernel would come before the fallback, and make more temporaries.
void prefer_kernels_of(DispatchKey cpu, DispatchKey own, torch::Library& library) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (name.getNamespace() == "aten" && op->hasKernelForDispatchKey(cpu) &&
        !op->hasKernelForDispatchKey(own) &&
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional)) {
      library.impl(c10::toString(name).c_str(), boxed<on_host>());
    }
  }
}

struct Unheard : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(stand_in, library) {
  c10::SetAllocator(kType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("generator", [] { return generator; });
  library.def("depart", depart);
  library.def("arrive", arrive);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<on_host>()); }
TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, library) { library.fallback(boxed<on_host>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_has_compatible_shallow_copy_type", can_take_data);
  implement<as_it_is<DispatchKey::CPU>>(
      library,
      {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
       "resize_", "is_set_to", "set_.source_Storage", "set_.source_Tensor",
       "set_.source_Storage_storage_offset"});
  // Left alone, these would ask for a kernel of the device's own.
  implement<on_host>(library, {"convolution", "convolution_backward"});
  prefer_kernels_of(DispatchKey::CPU, DispatchKey::PrivateUse1, library);
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  implement<as_it_is<DispatchKey::SparseCPU>>(
      library,
      {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_indices",
       "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "is_coalesced",
       "_coalesced_", "empty.memory_format", "empty_like", "clone", "copy_",
       "copy_sparse_to_sparse_", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_",
       "zero_", "zeros_like"});
  prefer_kernels_of(DispatchKey::SparseCPU, DispatchKey::SparsePrivateUse1, library);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  implement<autocast<true>>(
      library, {"linear", "matmul", "mm", "addmm", "bmm", "conv1d", "conv2d", "conv3d"});
  implement<autocast<false>>(
      library,
      {"mse_loss", "l1_loss", "cross_entropy_loss", "nll_loss", "softmax.int", "log_softmax.int",
       "layer_norm", "softplus", "exp", "log", "pow.Tensor_Scalar"});
}

constexpr const char* kCollectives[] = {
    "allreduce_", "broadcast_", "allgather_", "_allgather_base_", "gather_", "reduce_",
    "scatter_", "alltoall_base_", "barrier"};

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  Unheard unheard;  // torch has kernels here already, which need a back end for the device.
  c10::WarningUtils::WarningHandlerGuard guard(&unheard);
  for (const char* name : kCollectives) library.impl(name, boxed<collective>());
}

// Older versions of torch have no default for operators without a derivative.
TORCH_LIBRARY_IMPL(c10d, AutogradPrivateUse1, library) {
  for (const char* name : kCollectives) library.impl(name, torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_take_data);
}

}  // namespace

// Python reaches these through ctypes, so that no mode of torch's sees the calls.
extern "C" {
void stand_in_start() { start(); }
bool stand_in_is_started() { return started_in; }
bool stand_in_is_in_bad_fork() { return is_in_bad_fork(); }
int stand_in_current_index() { return current_index; }
void stand_in_set_index(int index) { current_index = index; }
void stand_in_synchronize() { synchronize(); }
int64_t stand_in_host_waits() { return host_waits; }
int64_t stand_in_allocated() { return allocated; }
int64_t stand_in_peak_allocated() { return peak_allocated; }
void stand_in_set_limit(int64_t bytes) { limit = bytes; }
void stand_in_reset_peak() { peak_allocated = allocated; }
}

}  // namespace stand_in
