// The module moeferry._native. Its types are described in _native.pyi.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "balance.hpp"
#include "bound_exchange.hpp"
#include "core/routing.hpp"
#include "group.hpp"
#include "moeferry/nccl.hpp"
#include "segments.hpp"

namespace moeferry::python {
namespace {

using Seconds = std::chrono::duration<double>;

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type =
        nb::module_::import_("moeferry._errors").attr("BY_STATUS")[static_cast<int>(error.status())];
    const char* message = error.what();
    const nb::object decoded = nb::steal(PyUnicode_DecodeUTF8(message, std::strlen(message), "replace"));
    PyErr_SetObject(type.ptr(), type(decoded, error.ranks()).ptr());
  }
}

void bind_options(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_prop_rw(
          "cuda", [](const Options& self) { return self.device.kind == DeviceKind::kCuda; },
          [](Options& self, bool cuda) { self.device.kind = cuda ? DeviceKind::kCuda : DeviceKind::kCpu; })
      .def_prop_rw(
          "device_index", [](const Options& self) { return self.device.index; },
          [](Options& self, int index) { self.device.index = index; })
      .def_prop_rw(
          "dtype", [](const Options& self) { return static_cast<int>(self.dtype); },
          [](Options& self, int code) { self.dtype = static_cast<DType>(code); })
      .def_prop_rw(
          "timeout", [](const Options& self) { return self.timeout.count(); },
          [](Options& self, double seconds) { self.timeout = Seconds(seconds); })
      .def_prop_rw(
          "transport", [](const Options& self) { return name_of(self.transport); },
          [](Options& self, nb::handle name) { self.transport = to_transport("transport", name); })
      .def_rw("node", &Options::node)
      .def_rw("num_experts", &Options::num_experts)
      .def_rw("placement", &Options::placement)
      .def_rw("hidden", &Options::hidden)
      .def_rw("top_k", &Options::top_k)
      .def_rw("max_tokens", &Options::max_tokens)
      .def_rw("arena_bytes", &Options::arena_bytes)
      .def_rw("split_tokens", &Options::split_tokens)
      .def_rw("at_home_top_k", &Options::at_home_top_k)
      .def_rw("zero_copy_slots", &Options::zero_copy_slots)
      .def_rw("zero_copy_rows", &Options::zero_copy_rows)
      .def_rw("maskable", &Options::maskable)
      .def_rw("num_sms", &Options::num_sms)
      .def_rw("local_sms", &Options::local_sms, nb::arg("value").none())
      .def_prop_rw(
          "replay_timeout", [](const Options& self) { return self.replay_timeout.count(); },
          [](Options& self, double seconds) { self.replay_timeout = Seconds(seconds); })
      .def_rw("pool_bytes", &Options::pool_bytes, nb::arg("value").none())
      .def_rw("trap_on_error", &Options::trap_on_error);
}

/// A method that takes `Args` and then a stream, and may wait.
template <auto kMethod, typename... Args>
void on_stream(BoundExchange& self, Args... args, std::uintptr_t stream) {
  self.waiting([&] { (self.core().*kMethod)(args..., reinterpret_cast<Stream>(stream)); });
}

void abort_exchanges(const std::vector<BoundExchange*>& exchanges) {
  std::vector<Exchange*> cores;
  for (BoundExchange* exchange : exchanges) {
    exchange->drop_pool();
    cores.push_back(&exchange->core());
  }
  Interruption::during([&] { abort_all(cores); });
}

void bind_exchange(nb::module_& module) {
  using Self = BoundExchange;
  const auto any = nb::arg().none();
  nb::class_<Self>(module, "Exchange")
      .def_static("open", &Self::open)
      .def("dispatch", &Self::dispatch, nb::arg(), any, any, any, any, any, nb::arg(), nb::arg(), any)
      .def("dispatch_weighted", &Self::dispatch_weighted, nb::arg(), any, any, any, any, nb::arg())
      .def("combine", &Self::combine, nb::arg(), any, any, any, any, any, any, nb::arg())
      .def("combine_buffer", &Self::combine_buffer)
      .def("plan_shape", &Self::plan_shape)
      .def("finish", &Self::finish)
      .def("copy_mask", &Self::copy_mask)
      .def("current_stream",
           [](Self& self, const Framework& framework) {
             return reinterpret_cast<std::uintptr_t>(framework.current_stream(self.core().options().device));
           })
      .def("barrier", &on_stream<&Exchange::barrier>)
      .def("release_pool", &on_stream<&Exchange::release_pool>)
      .def("sleep", &Self::sleep)
      .def("wake", &on_stream<&Exchange::wake>)
      .def("view_in_pool", &Self::view_in_pool)
      .def("reject", &on_stream<&Exchange::reject>)
      .def("set_masked", &on_stream<&Exchange::set_masked, int, bool>)
      .def("check", [](Self& self) { self.waiting([&] { self.core().check(); }); })
      .def("stats",
           [](Self& self) {
             const Stats stats = self.waiting([&] { return self.core().stats(); });
             return nb::make_tuple(stats.calls, stats.tokens_per_expert, stats.wait_seconds,
                                   stats.network_bytes, stats.pooled_calls, stats.pool_misses);
           })
      .def("wait_counters",
           [](Self& self, const Framework& framework) { return framework.view(self.core().wait_counters()); })
      .def("close",
           [](Self& self) {
             self.drop_pool();
             self.waiting([&] { self.core().close(); });
           })
      .def("abort", [](Self& self) { abort_exchanges({&self}); })
      .def("attach", &Self::attach)
      .def("shrink", &Self::shrink, any)
      .def("experts_of",
           [](Self& self, int rank, int experts) { return self.core().experts_of(rank, experts); })
      .def_prop_ro("last_ticket", &Self::last_ticket)
      .def_prop_ro("asleep", [](Self& self) { return self.core().is_asleep(); })
      .def_prop_ro("closed", [](Self& self) { return self.core().is_closed(); })
      .def_prop_ro("rank", [](Self& self) { return self.core().rank(); })
      .def_prop_ro("size", [](Self& self) { return self.core().size(); })
      .def_prop_ro("original_ranks", [](Self& self) { return self.core().original_ranks(); })
      .def_prop_ro("options", [](Self& self) { return self.core().options(); })
      .def_prop_ro("topology", [](Self& self) { return self.core().topology(); })
      .def_prop_ro("id", [](Self& self) { return self.core().id(); })
      .def_prop_ro("arena_bytes", [](Self& self) { return self.core().arena_bytes(); });
}

nb::dict offsets_by_name(nb::handle fields) {
  const RoutingOffsets offsets = offsets_of(to_shape(fields));
  nb::dict result;
  result["sent_words"] = offsets.sent_words;
  result["counts"] = offsets.counts;
  result["offsets"] = offsets.offsets;
  result["rank_starts"] = offsets.rank_starts;
  result["received_words"] = offsets.received_words;
  result["sources"] = offsets.sources;
  result["slot_rows"] = offsets.slot_rows;
  result["weights"] = offsets.weights;
  result["slots"] = offset_of_slots(to_shape(fields));
  return result;
}

void finalize_addresses(const std::vector<std::uintptr_t>& addresses, double timeout, const char* library) {
  std::vector<void*> communicators;
  communicators.reserve(addresses.size());
  for (const std::uintptr_t address : addresses) communicators.push_back(reinterpret_cast<void*>(address));
  finalize_communicators(communicators, {Seconds(timeout), library});
}

void bind_module(nb::module_& module) {
  // Programs keep exchanges in globals and in the frames of daemon threads, which is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(&translate_error);
  bind_group(module);
  bind_options(module);
  bind_exchange(module);
  bind_segments(module);
  bind_balance(module);
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<nb::object, nb::handle, nb::object, nb::object, nb::tuple, nb::object, nb::object>(),
           nb::arg("helper"), nb::arg("exchange_api").none(), nb::arg("empty"), nb::arg("empty_sent"),
           nb::arg("dtypes"), nb::arg("device"), nb::arg("may_recycle"))
      .def("make",
           [](const Framework& self, int dtype, std::int64_t rows, std::int64_t cols) {
             return self.make(Output::kRows, static_cast<DType>(dtype), rows, cols);
           })
      .def("recycles", &Framework::recycles);
  module.def("offsets_of", &offsets_by_name);
  module.def("abort_all", &abort_exchanges);
  module.def("arena_bytes_for", nb::overload_cast<const Options&, int>(&arena_bytes_for));
  module.def("arena_bytes_for", nb::overload_cast<const Options&, const Topology&>(&arena_bytes_for));
  module.def("finalize_communicators", &finalize_addresses, nb::call_guard<WithoutGil>());
  module.def("stop_other_threads", &stop_other_threads);
  module.def("await_other_threads", &await_other_threads);
  module.def("cuda_device_count", &cuda_device_count, "0 without a usable driver, or if built without CUDA.");
  module.def("check_cuda_driver", &check_cuda_driver);
  module.def("built_with_cuda", &built_with_cuda);
  module.def("version", &version);
}

}  // namespace
}  // namespace moeferry::python

NB_MODULE(_native, module) { moeferry::python::bind_module(module); }
