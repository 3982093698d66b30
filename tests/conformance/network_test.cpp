// The promises of a Network, on each of those that the suites use.

#include <gtest/gtest.h>

#include <cstring>

#include "case.hpp"
#include "networks/thread_network.hpp"

namespace moeferry::verify {
namespace {

using namespace std::chrono_literals;

Transfer filled(int peer, std::size_t bytes, int value) {
  const auto storage = std::make_shared<Bytes>(bytes, static_cast<std::byte>(value));
  return {peer, {storage, storage->data()}, bytes};
}

void require_filled(const Transfer& transfer, int value) {
  require(std::memcmp(transfer.data.get(), filled(0, transfer.bytes, value).data.get(), transfer.bytes) == 0,
          "a transfer does not hold ", value, " throughout; it starts with ",
          static_cast<int>(*transfer.data));
}

int next_of(const Rank& rank) { return (rank.index() + 1) % rank.size(); }
int previous_of(const Rank& rank) { return (rank.index() + rank.size() - 1) % rank.size(); }

CONFORMANCE_CASE(NetworkKeepsOrderWithinChannels, .suites = kCpuNodes) {
  // Equal in every bit that fits a tag of MPI.
  constexpr std::uint64_t kChannels[] = {7, 7 + (std::uint64_t{1} << 63)};
  constexpr std::size_t kSizes[] = {1, 1 << 20, 300};
  const Network& network = rank.seat().network;
  std::vector<Transfer> received;
  std::vector<PendingTransfers> pending;
  for (int i = 0; i < 6; ++i) {
    const Transfer send = filled(next_of(rank), kSizes[i % 3], 10 * rank.index() + i);
    pending.push_back(network(kChannels[i / 3], {&send, 1}, {}));
    received.push_back(filled(previous_of(rank), kSizes[i % 3], 255));
  }
  for (const int i : {3, 4, 0, 5, 1, 2}) pending.push_back(network(kChannels[i / 3], {}, {&received[i], 1}));
  for (const PendingTransfers& ended : pending) require(ended(kTimeout), "a transfer did not end");
  for (int i = 0; i < 6; ++i) require_filled(received[i], 10 * previous_of(rank) + i);
}

CONFORMANCE_CASE(NetworkOutlivesShortWaitsAndDroppedTransfers, .suites = kCpuNodes) {
  const Network& network = rank.seat().network;
  const Transfer receive = filled(previous_of(rank), 1 << 20, 255);
  const PendingTransfers received = network(1, {}, {&receive, 1});
  require(!received(0s) && !received(5ms), "a receive ended before its send began");
  {
    const Transfer unwanted = filled(next_of(rank), 1 << 20, 1);
    const Transfer unsent = filled(previous_of(rank), 64, 2);
    require(!network(2, {&unwanted, 1}, {})(1ms), "a large send ended with no receive");
    require(!network(3, {}, {&unsent, 1})(1ms), "a receive ended with no send");
  }
  rank.meet();
  const Transfer send = filled(next_of(rank), 1 << 20, rank.index());
  require(network(1, {&send, 1}, {})(kTimeout) && received(kTimeout), "a transfer did not end");
  require_filled(receive, previous_of(rank));
}

TEST(ThreadNetwork, RefusesSidesThatNameDifferentSizes) {
  const std::vector<Network> networks = thread_networks(2);
  const Transfer send = filled(1, 32, 1);
  const Transfer receive = filled(0, 48, 2);
  const PendingTransfers sent = networks[0](0, {&send, 1}, {});
  EXPECT_THROW(networks[1](0, {}, {&receive, 1})(0s), Failure);
  EXPECT_THROW(sent(0s), Failure);
}

}  // namespace
}  // namespace moeferry::verify
