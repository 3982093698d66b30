// Two nodes in network namespaces of their own, with a veth pair as the cable. Nothing leads out of them.

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>

#include "core/text.hpp"
#include "gloo_group.hpp"
#include "group/rendezvous.hpp"
#include "system/os.hpp"
#include "traffic.hpp"

namespace moeferry::testing {
namespace {

void ip(const std::string& arguments) {
  std::istringstream line("ip " + arguments);
  std::vector<std::string> words(std::istream_iterator<std::string>(line), {});
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  pid_t pid = 0;
  int status = 1;
  if (posix_spawnp(&pid, "ip", nullptr, nullptr, argv.data(), environ) == 0) waitpid(pid, &status, 0);
  if (status != 0) {
    throw std::runtime_error(text("ip ", arguments, " failed; the command is in the package iproute2"));
  }
}

class Namespaces : public ::testing::Test {
 protected:
  void SetUp() override {
    const pid_t pid = fork();
    if (pid == 0) _exit(unshare(CLONE_NEWNET) == 0 ? 0 : 1);
    int status = 1;
    waitpid(pid, &status, 0);
    if (status != 0) GTEST_SKIP() << "this user may not make network namespaces";
  }

  /// Even ranks go to one namespace and odd ranks to another, where ranks 0 and 1 then run `configure`.
  static void plug_in(const Member& me, const std::function<void()>& configure) {
    for (const char* user : {"MOEFERRY", "NCCL", "GLOO"}) unsetenv(text(user, "_SOCKET_IFNAME").c_str());
    if (me.rank < 2 && unshare(CLONE_NEWNET) != 0) throw_errno("make a network namespace");
    const std::vector<std::string> pids = me.gather({}, bytes_of(getpid()));
    const auto pid_of = [&](int rank) { return *from_bytes<pid_t>(pids[rank]); };
    const UniqueFd home(open(text("/proc/", pid_of(me.rank % 2), "/ns/net").c_str(), O_RDONLY));
    if (setns(home.get(), CLONE_NEWNET) != 0) throw_errno("enter a network namespace");
    if (me.rank == 0) ip(text("link add cable type veth peer name cable netns ", pid_of(1)));
    me.meet();
    if (me.rank < 2) {
      ip("link set lo up");
      ip("link set cable up");
      configure();
    }
    me.meet();
  }

  static std::string address_of(int rank) { return text("10.9.0.", 1 + rank % 2); }
};

TEST_F(Namespaces, EveryRankTimesOutWhenTheLinkIsCut) {
  constexpr double kTimeout = 2;
  run_job(4, [&](const Member& me) {
    plug_in(me, [&] { ip(text("address add ", address_of(me.rank), "/24 dev cable")); });
    Traffic traffic(DeviceKind::kCpu, me.rank);
    Exchange exchange(group_with_gloo(me, {}, {}, address_of(me.rank)), traffic.options(kTimeout));
    EXPECT_EQ(exchange.topology().ranks_of(1), (Ranks{1, 3}));
    traffic.round_trip(exchange);
    me.meet();
    if (me.rank == 0) ip("link set cable down");
    me.meet();

    const Ranks other_side = me.rank % 2 == 0 ? Ranks{1, 3} : Ranks{0, 2};
    const double waited = seconds_taken([&] {
      EXPECT_TRUE(fails([&] { traffic.dispatch(exchange); }, Status::kPeerTimeout, other_side, {"cut link"}));
    });
    EXPECT_NEAR(waited, kTimeout, 1);
    // Neither half has a majority.
    EXPECT_TRUE(fails([&] { exchange.shrink(); }, Status::kPeerTimeout, other_side, {"majority"}));
  });
}

TEST_F(Namespaces, TheAddressThatWorksIsFoundOrTheOnesTriedAreNamed) {
  run_job(2, [](const Member& me) {
    plug_in(me, [&] {
      ip("link add docker0 type veth peer name dead-end");
      ip("link set docker0 up");
      ip("address add 172.17.0.1/16 dev docker0");
      ip("link set dead-end up");
      // The peer has a route to the first, where nobody answers, and none to the second.
      ip(text("address add 172.17.9.", 1 + me.rank, "/32 dev dead-end"));
      ip(text("address add 10.8.", me.rank, ".1/24 dev dead-end"));
      ip("link set docker0 arp off");
      ip(text("address add fd09::", 1 + me.rank, "/64 dev cable nodad"));
    });
    const auto gather = [&] { return connect_mesh(me.group(), {Seconds{15}, {}})->all_gather(me.rank); };
    EXPECT_EQ(gather(), (Ranks{0, 1}));

    setenv("GLOO_SOCKET_IFNAME", "cable", 1);
    EXPECT_EQ(gather(), (Ranks{0, 1}));
    if (me.rank == 1) setenv("NCCL_SOCKET_IFNAME", "ib", 1);
    EXPECT_TRUE(fails(gather, Status::kInvalidArgument, {1}, {"NCCL_SOCKET_IFNAME=ib", "cable"}));

    setenv("MOEFERRY_SOCKET_IFNAME", "dead,docker", 1);
    ip(text("address del 172.17.9.", 1 + me.rank, "/32 dev dead-end"));
    EXPECT_TRUE(
        fails(gather, Status::kSystem, {1 - me.rank},
              {text("10.8.", 1 - me.rank, ".1:"), "unreachable", "172.17.0.1:", "MOEFERRY_SOCKET_IFNAME"}));
  });
}

}  // namespace
}  // namespace moeferry::testing
