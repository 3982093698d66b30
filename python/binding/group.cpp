#include "group.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <thread>

#include "interruption.hpp"
#include "moeferry/group.hpp"
#include "moeferry/topology.hpp"
#include "values.hpp"

namespace moeferry::python {
namespace {

using Seconds = std::chrono::duration<double>;

Group::AllGather wrap_all_gather(nb::object all_gather) {
  return
      [function = share(std::move(all_gather))](std::span<const std::byte> mine, std::span<std::byte> all) {
        const WithGil gil;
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

Network wrap_network(nb::object network) {
  return [start = share(std::move(network))](std::uint64_t channel, std::span<const Transfer> sends,
                                             std::span<const Transfer> receives) -> PendingTransfers {
    std::shared_ptr<PyObject> wait;
    Interruption::call_back(
        [&] { wait = share(nb::handle(start.get())(channel, to_python(sends), to_python(receives))); });
    return [wait](Seconds limit) mutable {
      // Interrupted transfers never report an end, lest the call return before it has seen the interruption.
      bool ended = false;
      if (!wait) {
        std::this_thread::sleep_for(limit);
      } else if (!Interruption::call_back(
                     [&] { ended = static_cast<bool>(nb::bool_(nb::handle(wait.get())(limit.count()))); })) {
        wait.reset();
      }
      return ended;
    };
  };
}

NetworkOffer wrap_offer(const nb::object& offer) {
  const auto connect = [method = share(offer.attr("connect"))](const std::vector<std::string>& addresses,
                                                               Seconds limit) {
    bool connected = false;
    Interruption::call_back_or_abort(
        [&] { connected = nb::cast<bool>(nb::handle(method.get())(addresses, limit.count())); });
    return connected;
  };
  return {nb::cast<std::string>(offer.attr("address")), connect, wrap_network(offer)};
}

NetworkMaker wrap_network_maker(nb::object maker) {
  return [make = share(std::move(maker))](int rank, int size, Seconds timeout) {
    NetworkOffer offer;
    Interruption::call_back_or_abort(
        [&] { offer = wrap_offer(nb::handle(make.get())(rank, size, timeout.count())); });
    return offer;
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
      .def(
          "set_network_maker",
          [](Group& self, nb::object maker) { self.set_network_maker(wrap_network_maker(std::move(maker))); })
      .def("abort", [](const Group& self) { Interruption::during([&] { self.abort(); }); });

  nb::class_<Topology>(module, "Topology")
      .def("__init__",
           [](Topology* self, const std::vector<int>& labels, nb::handle network,
              nb::handle host_wait_network, const std::string& why_not_gin) {
             new (self) Topology(labels, to_transport("network", network),
                                 to_transport("host_wait_network", host_wait_network), why_not_gin);
           })
      .def_prop_ro("ranks", &Topology::ranks)
      .def_prop_ro("network", [](const Topology& self) { return name_of(self.network()); })
      .def_prop_ro("host_wait_network",
                   [](const Topology& self) { return name_of(self.host_wait_network()); })
      .def_prop_ro("why_not_gin", &Topology::why_not_gin)
      .def("node_of", &Topology::node_of)
      .def("carrier", &Topology::carrier);
}

}  // namespace moeferry::python
