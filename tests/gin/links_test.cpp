#include <gtest/gtest.h>

#include <set>

#include "core/links.hpp"
#include "moeferry/error.hpp"
#include "net/gin_links.hpp"
#include "verify/nodes.hpp"

namespace moeferry::verify {
namespace {

Topology even_nodes(int nodes, int ranks_each) {
  std::vector<int> labels(static_cast<std::size_t>(nodes) * ranks_each);
  for (int rank = 0; rank < std::ssize(labels); ++rank) labels[rank] = rank / ranks_each;
  return Topology(labels, Transport::kGin);
}

TEST(GinLinks, EveryChunkHasSignalsOfItsOwnOnWhichBothEndsAgree) {
  for (const Nodes nodes :
       {Nodes::kHalves, Nodes::kLastApart, Nodes::kInterleaved, Nodes::kEachAlone, Nodes::kUneven}) {
    const Topology topology(node_labels(nodes, 13), Transport::kGin);
    for (int rank = 0; rank < topology.ranks(); ++rank) {
      const GinLinks links(topology, rank);
      const Links used(topology, rank);
      std::set<int> peers;
      std::set<int> numbers;
      for (const NodeLink& link : used.carriers) peers.insert(link.peer);
      for (const NodeLink& link : used.sources) peers.insert(link.peer);
      for (const int peer : peers) {
        const GinLinks theirs(topology, peer);
        EXPECT_EQ(links.to(peer).there, theirs.to(rank).here);
        EXPECT_EQ(links.signals_per_context(), theirs.signals_per_context());
        EXPECT_LT(links.to(peer).here * GinLinks::kRoundSignals, links.first_trip_signal());
        numbers.insert(links.to(peer).here);
      }
      EXPECT_EQ(numbers.size(), peers.size());
      EXPECT_THROW(links.to(rank), InvalidArgument);
    }
  }
}

TEST(GinLinks, AThousandRanksFitTheSignalsOfOneEfaCard) {
  const GinLinks few(even_nodes(16, 8), 0);
  EXPECT_EQ(few.stripes(), 2);
  EXPECT_EQ(few.contexts() * few.signals_per_context(), 240);
  const GinLinks most_with_trips(even_nodes(52, 8), 0);
  EXPECT_TRUE(most_with_trips.has_trips());
  EXPECT_EQ(most_with_trips.contexts() * most_with_trips.signals_per_context(), 510);
  EXPECT_FALSE(GinLinks(even_nodes(53, 8), 0).has_trips());
  EXPECT_TRUE(GinLinks(even_nodes(64, 1), 0, true).has_trips());
  const GinLinks many(even_nodes(128, 8), 0);
  EXPECT_EQ(many.stripes(), 1);
  EXPECT_EQ(many.contexts() * many.signals_per_context(), 508);
}

TEST(GinLinks, FollowTheRailsOfEveryStrideThatDividesAllNodes) {
  EXPECT_TRUE(GinLinks(even_nodes(4, 8), 3).follow_rails(8));
  EXPECT_FALSE(GinLinks(even_nodes(8, 4), 3).follow_rails(8));
  const GinLinks uneven(Topology({0, 0, 0, 0, 1, 1}, Transport::kGin), 0);
  EXPECT_TRUE(uneven.follow_rails(2));
  EXPECT_FALSE(uneven.follow_rails(4));
}

}  // namespace
}  // namespace moeferry::verify
