// close() while a call waits, as a program does when it is told to stop.

#include <atomic>
#include <cstdlib>
#include <thread>

#include "core/text.hpp"
#include "devices.hpp"
#include "gloo_group.hpp"

namespace moeferry::testing {
namespace {

enum class Closer { kCallback, kOtherThread };

/// Rank 0 waits in `call` for rank 1, which comes only once that has thrown. No timeout could end it in time.
void close_during(DeviceKind kind, bool two_nodes, Closer closer,
                  const std::function<void(Traffic&, Exchange&)>& call, Mode mode = Mode::kHostWait) {
  run_job(2, [&](const Member& me) {
    pose_as_a_host(me);
    Traffic traffic(kind, me.rank);
    Options options = traffic.options(3600);
    if (two_nodes) options.node = text("node-", me.rank);
    std::optional<Exchange> exchange;
    std::atomic<bool> armed = false;
    std::atomic<bool> waiting = false;
    options.interrupted = [&] {
      waiting = armed.load();
      if (waiting && closer == Closer::kCallback) exchange->close();
      return false;
    };
    exchange.emplace(two_nodes && kind == DeviceKind::kCpu ? group_with_gloo(me) : me.group(), options);
    traffic.round_trip(*exchange);
    std::atomic<int> finalized = 0;
    exchange->attach(&finalized, [&] { ++finalized; });
    me.meet();

    if (me.rank == 0) {
      const std::jthread other([&] {
        if (closer == Closer::kOtherThread && eventually([&] { return waiting.load(); })) exchange->close();
      });
      armed = true;
      EXPECT_TRUE(fails([&] { call(traffic, *exchange); }, Status::kAborted, {0}));
    }
    me.meet();
    EXPECT_EQ(finalized, me.rank == 0 ? 1 : 0);
    if (me.rank == 1) {
      // The header of the closed call may come before the news of the close, so this call must match it.
      EXPECT_TRUE(fails([&] { traffic.round_trip(*exchange, mode); }, Status::kPeerLost, {0}, {"closed"}));
      EXPECT_EQ(exchange->shrink().original_ranks(), Ranks{1});
    }
    me.meet();
  });
}

class CloseInCall : public OnEachDevice {
 protected:
  static void in_every_mode(bool two_nodes, Closer closer) {
    for (const Mode mode : {Mode::kHostWait, Mode::kNoHostWait, Mode::kSplit}) {
      SCOPED_TRACE(static_cast<int>(mode));
      close_during(
          GetParam(), two_nodes, closer,
          [mode](Traffic& traffic, Exchange& exchange) {
            traffic.load();
            traffic.dispatch(exchange, mode);
            exchange.check();
          },
          mode);
    }
  }
};

TEST_P(CloseInCall, FromTheCallback) { in_every_mode(false, Closer::kCallback); }
TEST_P(CloseInCall, FromAnotherThread) { in_every_mode(false, Closer::kOtherThread); }
TEST_P(CloseInCall, FromTheCallbackAcrossNodes) { in_every_mode(true, Closer::kCallback); }
TEST_P(CloseInCall, FromAnotherThreadAcrossNodes) { in_every_mode(true, Closer::kOtherThread); }

TEST_P(CloseInCall, EndsAShrink) {
  for (const Closer closer : {Closer::kCallback, Closer::kOtherThread}) {
    close_during(GetParam(), false, closer,
                 [](Traffic& /*traffic*/, Exchange& exchange) { exchange.shrink(); });
  }
}

MOEFERRY_ON_EACH_DEVICE(CloseInCall);

}  // namespace
}  // namespace moeferry::testing
