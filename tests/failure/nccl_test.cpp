// Linked with the stand-in NCCL.

#include "moeferry/nccl.hpp"

#include <future>

#include "job.hpp"
#include "stand_in_nccl.hpp"

namespace moeferry::testing {
namespace {

struct TwoRanks {
  explicit TwoRanks(bool blocking = true) : at{{&missing, blocking}, {&missing, blocking}} {}

  std::atomic<int> missing{2};
  StandInComm at[2];
};

void finalize(const std::vector<void*>& communicators, double timeout_seconds = 15) {
  finalize_communicators(communicators, {std::chrono::duration<double>(timeout_seconds)});
}

void expect_freed(const StandInComm& comm, bool aborted) {
  EXPECT_EQ(comm.times_freed, 1);
  EXPECT_EQ(comm.aborted, aborted);
  EXPECT_FALSE(comm.misused);
}

TEST(StandInNccl, HangsWhenRanksFinalizeOneByOneInOppositeOrders) {
  TwoRanks comms[2];
  std::future<void> ranks[2];
  for (int rank = 0; rank < 2; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      ncclCommFinalize(&comms[rank].at[rank]);
      ncclCommFinalize(&comms[1 - rank].at[rank]);
    });
  }
  for (const auto& rank : ranks) {
    EXPECT_EQ(rank.wait_for(std::chrono::milliseconds(250)), std::future_status::timeout);
  }
  for (TwoRanks& comm : comms) comm.missing = 0;
}

class FinalizeCommunicators : public ::testing::TestWithParam<bool> {};

TEST_P(FinalizeCommunicators, FinishesWhateverTheOrdersAndSets) {
  // Each of three ranks holds two of the three communicators, in the order that makes a cycle of waits.
  TwoRanks comms[] = {TwoRanks(GetParam()), TwoRanks(GetParam()), TwoRanks(GetParam())};
  run_threads(3, [&](const Group& group) {
    StandInComm* first = &comms[group.rank()].at[0];
    finalize({first, nullptr, &comms[(group.rank() + 1) % 3].at[1], first});
  });
  for (const TwoRanks& comm : comms) {
    for (const StandInComm& end : comm.at) expect_freed(end, false);
  }
}

TEST_P(FinalizeCommunicators, AbortsAtTheDeadline) {
  TwoRanks first(GetParam());
  TwoRanks second(GetParam());
  EXPECT_TRUE(
      fails([&] { finalize({&first.at[0], &second.at[0]}, 0.2); }, Status::kPeerTimeout, {}, {"0.2 s"}));
  expect_freed(first.at[0], true);
  expect_freed(second.at[0], true);
}

TEST_P(FinalizeCommunicators, AbortsAndThrowsOnAnError) {
  TwoRanks comm(GetParam());
  comm.missing = 1;
  comm.at[0].result = 2;
  EXPECT_TRUE(
      fails([&] { finalize({&comm.at[0]}); }, Status::kSystem, {}, {"Finalize", "the stand-in's error"}));
  expect_freed(comm.at[0], true);
}

INSTANTIATE_TEST_SUITE_P(, FinalizeCommunicators, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "Blocking" : "NonBlocking"; });

TEST(FinalizeArguments, BadOnesLeaveTheCommunicatorsUntouched) {
  TwoRanks comm;
  const std::vector<void*> mine = {&comm.at[0]};
  const auto with_library = [&](const char* path) { finalize_communicators(mine, {.library = path}); };
  EXPECT_TRUE(fails([&] { finalize(mine, -1); }, Status::kInvalidArgument, {}, {"timeout", "-1"}));
  EXPECT_TRUE(
      fails([&] { with_library("/no/libnccl.so"); }, Status::kInvalidArgument, {}, {"/no/libnccl.so"}));
  EXPECT_TRUE(fails([&] { with_library("libc.so.6"); }, Status::kInvalidArgument, {}, {"ncclGroupStart"}));
  EXPECT_FALSE(comm.at[0].finalize_called);

  comm.missing = 1;
  with_library(STAND_IN_NCCL_PATH);
  expect_freed(comm.at[0], false);
}

}  // namespace
}  // namespace moeferry::testing
