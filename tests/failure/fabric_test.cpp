// Machines that share memory by fabric handle are one node. Ranks of different machines talk over TCP here
// too, so no descriptor can pass between them.

#include <cstdlib>

#include "core/text.hpp"
#include "fabric_stand_in.hpp"
#include "gloo_group.hpp"
#include "group/group_state.hpp"
#include "memory/cuda_space.hpp"
#include "standard_error.hpp"
#include "traffic.hpp"

namespace moeferry::testing {
namespace {

constexpr std::string_view kNotice = "stay separate nodes";

/// `machines` has a letter for each rank.
Group on_machines(Group group, std::string_view machines, const Fabric& fabric = {}) {
  group.state().stand_in = {std::string(1, machines[group.rank()]), [fabric](int ranks, std::int64_t bytes) {
                              return std::make_shared<FabricSpace>(fabric, ranks, bytes);
                            }};
  return group;
}

/// A letter for each rank.
std::string nodes_in(const Exchange& exchange) {
  std::string nodes;
  for (int rank = 0; rank < exchange.size(); ++rank)
    nodes += static_cast<char>('a' + exchange.topology().node_of(rank));
  return nodes;
}

TEST(FabricNodes, MachinesThatMapEachOtherAreOneNodeAndNeedNoNetwork) {
  run_job(4, [](const Member& me) {
    const StandardError log;
    const Group group = on_machines(me.group(), "abac");
    for (const bool pooled : {false, true}) {
      Traffic traffic(DeviceKind::kCpu, me.rank, pooled);
      Options options = traffic.options();
      options.transport = pooled ? Transport::kMemory : Transport::kAuto;
      Exchange exchange(group, options);
      EXPECT_EQ(nodes_in(exchange), "aaaa");
      EXPECT_EQ(exchange.topology().network(), Transport::kMemory);
      for (const Mode mode : kModes) traffic.round_trip(exchange, mode);
      EXPECT_EQ(exchange.stats().pooled_calls > 0, pooled);

      const std::function<void()> step = traffic.capture_step(exchange);
      exchange.sleep();
      exchange.wake();
      traffic.load();
      step();
      traffic.verify(exchange);
    }
    EXPECT_EQ(log.lines_with(kNotice), 0);
  });
}

TEST(FabricNodes, DomainsAreJoinedByTheNetwork) {
  run_job(5, [](const Member& me) {
    const StandardError log;
    // The last machine is alone in its domain, so its rank shares by descriptor.
    const Fabric fabric{.domain = std::string(1, "xyxyz"[me.rank])};
    Traffic traffic(DeviceKind::kCpu, me.rank);
    Exchange exchange(on_machines(group_with_gloo(me), "abcde", fabric), traffic.options());
    EXPECT_EQ(nodes_in(exchange), "ababc");
    for (const Mode mode : kModes) traffic.round_trip(exchange, mode);
    exchange.sleep();
    exchange.wake();
    traffic.round_trip(exchange);
    EXPECT_EQ(log.lines_with(kNotice), 0);
    me.meet();
  });
}

TEST(FabricNodes, OneRankThatCannotShareKeepsItsWholeMachineApart) {
  run_job(4, [](const Member& me) {
    const Group group = group_with_gloo(me);
    Traffic traffic(DeviceKind::kCpu, me.rank);
    const std::pair<Fabric, std::string_view> faults[] = {{{.domain = ""}, "it has no domain"},
                                                          {{.has_channel = false}, "it has no channel"},
                                                          {{.imports = false}, "the import is refused"},
                                                          {{.drops_stores = true}, "store to that memory"}};
    for (const auto& [fault, cause] : faults) {
      SCOPED_TRACE(cause);
      const StandardError log;
      Options options = traffic.options();
      Exchange exchange(on_machines(group, "abcc", me.rank == 3 ? fault : Fabric{}), options);
      EXPECT_EQ(nodes_in(exchange), "aabb");
      traffic.round_trip(exchange);
      EXPECT_EQ(log.lines_with(kNotice), me.rank == 0 ? 1 : 0);
      EXPECT_EQ(log.lines_with(cause), me.rank == 0 ? 1 : 0);

      options.transport = Transport::kMemory;
      EXPECT_TRUE(fails([&] { Exchange(group, options); }, Status::kInvalidArgument, {2, 3},
                        {"one node", "rank 3 cannot map", cause}));
    }
  });
}

TEST(FabricNodes, ArenasThatTheFabricCannotHoldGoOverTheNetwork) {
  run_job(3, [](const Member& me) {
    const StandardError log;
    const Group group =
        on_machines(group_with_gloo(me), "aab", {.most_bytes = me.rank == 2 ? 1 << 20 : 1 << 30});
    Traffic traffic(DeviceKind::kCpu, me.rank);
    Options options = traffic.options();
    Exchange exchange(group, options);
    EXPECT_EQ(nodes_in(exchange), "aab");
    traffic.round_trip(exchange);
    EXPECT_EQ(log.lines_with("the fabric is full"), me.rank == 0 ? 1 : 0);

    options.transport = Transport::kMemory;
    EXPECT_TRUE(fails([&] { Exchange(group, options); }, Status::kSystem, {2}, {"the fabric is full"}));
  });
}

TEST(FabricNodes, NamesDemandsAndSettingsKeepMachinesApart) {
  run_job(3, [](const Member& me) {
    const Group group = on_machines(group_with_gloo(me), "abc");
    Traffic traffic(DeviceKind::kCpu, me.rank);
    const auto nodes_with = [&](const std::string& name, Transport transport = Transport::kAuto) {
      Options options = traffic.options();
      options.node = name;
      options.transport = transport;
      return nodes_in(Exchange(group, options));
    };
    EXPECT_EQ(nodes_with("rack"), "aaa");
    EXPECT_EQ(nodes_with(me.rank == 1 ? "east" : "west"), "aba");
    EXPECT_EQ(nodes_with(text(me.rank)), "abc");
    EXPECT_EQ(nodes_with("", Transport::kHost), "abc");

    const auto set_on_rank_1 = [&](const char* variable, const char* value) {
      if (me.rank == 1) setenv(variable, value, 1);
    };
    set_on_rank_1("MOEFERRY_NODE_ID", "east");
    EXPECT_EQ(nodes_with(""), "aba");
    set_on_rank_1("MOEFERRY_NODE_ID", "");
    set_on_rank_1("NCCL_MNNVL_ENABLE", "0");
    EXPECT_EQ(nodes_with(""), "aba");
    set_on_rank_1("MOEFERRY_FABRIC", "1");
    EXPECT_EQ(nodes_with(""), "aaa");
    set_on_rank_1("MOEFERRY_PEER_ACCESS", "0");
    EXPECT_EQ(nodes_with(""), "aba");
    set_on_rank_1("MOEFERRY_PEER_ACCESS", "");
    set_on_rank_1("MOEFERRY_FABRIC", "0");
    EXPECT_TRUE(fails([&] { nodes_with("", Transport::kMemory); }, Status::kInvalidArgument, {1},
                      {"MOEFERRY_FABRIC is 0"}));
    set_on_rank_1("MOEFERRY_FABRIC", "yes");
    EXPECT_TRUE(fails([&] { nodes_with(""); }, Status::kInvalidArgument, {1}, {"MOEFERRY_FABRIC", "0 or 1"}));
  });
}

TEST(FabricNodes, ADeathOnAnotherMachineIsSeenAtOnceAndTheSurvivorsShareAgain) {
  run_job(3, [](const Member& me) {
    Traffic traffic(DeviceKind::kCpu, me.rank);
    Exchange exchange(on_machines(me.group(), "abc"), traffic.options(60));
    traffic.round_trip(exchange);
    me.meet();
    if (me.rank == 1) me.die();
    EXPECT_TRUE(fails([&] { traffic.round_trip(exchange); }, Status::kPeerLost, {1}));
    Exchange successor = exchange.shrink();
    EXPECT_EQ(nodes_in(successor), "aa");
    traffic.round_trip(successor);
  });
}

TEST(FabricNodes, ARankOnAnotherMachineCanBeMasked) {
  run_job(3, [](const Member& me) {
    Traffic traffic(DeviceKind::kCpu, me.rank);
    Options options = traffic.options(60);
    options.maskable = true;
    Exchange exchange(on_machines(me.group(), "aab"), options);
    traffic.round_trip(exchange, Mode::kSplit);
    me.meet();
    if (me.rank == 2) me.die();
    traffic.load();
    traffic.dispatch(exchange, Mode::kSplit);
    traffic.combine(exchange, Mode::kSplit);
    traffic.verify(exchange, exchange.experts_of(2));
  });
}

#if MOEFERRY_WITH_CUDA
TEST(FabricNodesGpu, TheMachinesAreOneNodeIfAndOnlyIfTheDriverShares) {
  if (!has_gpu()) GTEST_SKIP() << "there is no CUDA device";
  run_job(2, [](const Member& me) {
    pose_as_a_host(me);
    Traffic traffic(DeviceKind::kCuda, me.rank);
    const std::shared_ptr<AddressSpace> space =
        make_cuda_space(traffic.queue().device().index, 1, 2 << 20, SpaceUse::kProbe);
    const std::optional<Error> no_domain = error_of([&] { space->fabric_domain(); });
    const std::optional<Error> no_handle = error_of([&] {
      const std::shared_ptr<Physical> memory = space->allocate_shared(Sharing::kByFabric);
      space->import_handle(space->export_handle(*memory), me.rank);
    });
    for (const std::optional<Error>& error : {no_domain, no_handle}) {
      if (error && me.rank == 0) std::printf("no fabric: %s\n", error->what());
    }
    std::fflush(stdout);
    if (no_handle) {
      EXPECT_TRUE(is_error(no_handle, Status::kSystem, {}, {"IMEX"}));
    }

    const Group group = me.group();
    group.state().stand_in.machine = text(me.rank);
    Exchange exchange(group, traffic.options(30));
    EXPECT_EQ(nodes_in(exchange), no_domain || no_handle ? "ab" : "aa");
    traffic.round_trip(exchange);
    me.meet();
  });
}
#endif

}  // namespace
}  // namespace moeferry::testing
