#include "group.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <stdexcept>
#include <thread>

#include "interruption.hpp"
#include "moeferry/group.hpp"
#include "moeferry/topology.hpp"
#include "values.hpp"

namespace moeferry::python {
namespace {

using Seconds = std::chrono::duration<double>;

/// A reference that any thread may copy or drop.
std::shared_ptr<PyObject> share(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            // Once the interpreter is shutting down, asking for the GIL would end the thread.
            if (Py_IsInitialized() == 0) return;
            const nb::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

Group::AllGather wrap_all_gather(nb::object all_gather) {
  return
      [function = share(std::move(all_gather))](std::span<const std::byte> mine, std::span<std::byte> all) {
        const nb::gil_scoped_acquire gil;
        const auto gathered =
            nb::cast<nb::bytes>(nb::handle(function.get())(nb::bytes(mine.data(), mine.size())));
        if (gathered.size() != all.size()) {
          throw InvalidArgument(
              text("all_gather returned ", gathered.size(), " bytes in all; it must return ", all.size()));
        }
        std::memcpy(all.data(), gathered.data(), all.size());
      };
}

/// Pairs of a peer and a NumPy array, which keeps the bytes mapped.
nb::list to_python(std::span<const Transfer> transfers) {
  using Bytes = std::shared_ptr<std::byte>;
  nb::list pairs;
  for (const Transfer& transfer : transfers) {
    auto bytes = std::make_unique<Bytes>(transfer.data);
    const nb::capsule owner(bytes.get(), [](void* held) noexcept {
      // MPI is finalized after the interpreter, and may still write to an abandoned receive.
      if (Py_IsInitialized() != 0) delete static_cast<Bytes*>(held);
    });
    std::ignore = bytes.release();
    nb::ndarray<nb::numpy, std::uint8_t> array(transfer.data.get(), {transfer.bytes}, owner);
    pairs.append(nb::make_tuple(transfer.peer, array.cast()));
  }
  return pairs;
}

/// Runs a part of the network. False if it was interrupted, for which the exchange will abort.
template <typename Callback>
bool call_network(const Callback& callback) {
  const nb::gil_scoped_acquire gil;
  try {
    callback();
    return true;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception) && Interruption::defer(std::current_exception())) return false;
    // The library keeps errors, and drops them on threads that must not wait for the GIL.
    throw std::runtime_error(text(nb::inst_name(error.value()).c_str(), ": ", str_of(error.value())));
  }
}

Network wrap_network(nb::object network) {
  return [start = share(std::move(network))](std::uint64_t channel, std::span<const Transfer> sends,
                                             std::span<const Transfer> receives) -> PendingTransfers {
    std::shared_ptr<PyObject> wait;
    call_network(
        [&] { wait = share(nb::handle(start.get())(channel, to_python(sends), to_python(receives))); });
    return [wait](Seconds limit) mutable {
      // Interrupted transfers never end, or the call could return before it has seen the interruption.
      bool ended = false;
      if (!wait) {
        std::this_thread::sleep_for(limit);
      } else if (!call_network(
                     [&] { ended = static_cast<bool>(nb::bool_(nb::handle(wait.get())(limit.count()))); })) {
        wait.reset();
      }
      return ended;
    };
  };
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def("__init__",
           [](Group* self, int rank, int size, nb::object all_gather) {
             new (self) Group(rank, size, wrap_all_gather(std::move(all_gather)));
           })
      .def_static("threads", &Group::threads)
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def("set_network",
           [](Group& self, nb::object network) { self.set_network(wrap_network(std::move(network))); })
      .def("abort", &Group::abort, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Topology>(module, "Topology")
      .def("__init__",
           [](Topology* self, const std::vector<int>& labels, nb::handle network) {
             new (self) Topology(labels, to_transport("network", network));
           })
      .def_prop_ro("ranks", &Topology::ranks)
      .def_prop_ro("network", [](const Topology& self) { return name_of(self.network()); })
      .def("node_of", &Topology::node_of)
      .def("carrier", &Topology::carrier);
}

}  // namespace moeferry::python
