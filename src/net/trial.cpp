#include "net/trial.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "core/text.hpp"
#include "net/await_together.hpp"
#include "protocol/common/monitor.hpp"

namespace moeferry {
namespace {

/// Enough for a chunk to be striped over all the contexts that a call would use.
constexpr std::int64_t kTrialChunkBytes = 128 << 10;
/// A halted transfer ends within milliseconds.
constexpr Seconds kHaltTakes{2};

struct TrialBatch {
  int parity = 0;
  std::vector<Chunk> sends;
  std::vector<Chunk> receives;
};

/// The batches of a call, in its boxes: the notify messages, two rounds to the carriers, and two rounds back.
std::vector<TrialBatch> plan_trial(const Links& links, const ChunkLayout& layout) {
  std::vector<TrialBatch> batches;
  const auto add = [&](const std::vector<NodeLink>& to, const std::vector<NodeLink>& from, int parity,
                       std::int64_t bytes, const auto& outbox, const auto& inbox) {
    TrialBatch& batch = batches.emplace_back(TrialBatch{parity});
    for (const NodeLink& link : to)
      batch.sends.push_back({link.peer, outbox(link.box), inbox(link.peer_box), bytes});
    for (const NodeLink& link : from)
      batch.receives.push_back({link.peer, inbox(link.box), outbox(link.peer_box), bytes});
  };
  add(
      links.carriers, links.sources, 0, layout.notify_bytes, [&](int box) { return layout.notify_out(box); },
      [&](int box) { return layout.notify_in(box); });
  for (int round = 0; round < 4; ++round) {
    const bool back = round >= 2;
    add(
        back ? links.sources : links.carriers, back ? links.carriers : links.sources, round & 1,
        std::min(layout.chunk_bytes, kTrialChunkBytes), [&](int box) { return layout.outbox(round, box); },
        [&](int box) { return layout.inbox(round, box); });
  }
  return batches;
}

/// No two chunks are alike, so one that is stale or in the wrong box fails the check.
std::string trial_chunk(int batch, int from, int to, std::int64_t bytes) {
  std::seed_seq seed{batch, from, to};
  std::vector<std::uint32_t> words(bytes / sizeof(std::uint32_t) + 1);
  std::ranges::generate(words, std::mt19937(seed));
  std::string chunk(reinterpret_cast<const char*>(words.data()), bytes);
  const ChunkHead head{.bytes = static_cast<std::uint32_t>(bytes)};
  std::memcpy(chunk.data(), &head, sizeof(head));
  return chunk;
}

/// One rank's part. It owns all that it uses, since a transport may keep it waiting for good.
struct TrialRun {
  void operator()() const {
    for (int index = 0; index < std::ssize(batches); ++index) {
      if (!move_and_check(index)) return;
    }
    for (const TrialBatch& batch : batches) {
      for (const std::vector<Chunk>* chunks : {&batch.sends, &batch.receives}) {
        for (const Chunk& chunk : *chunks) write(chunk, std::string(chunk.bytes, '\0'));
      }
    }
  }

  /// False if the trial has been given up.
  bool move_and_check(int index) const {
    const TrialBatch& batch = batches[index];
    for (const Chunk& chunk : batch.sends) write(chunk, trial_chunk(index, rank, chunk.peer, chunk.bytes));
    gin->start({.sends = batch.sends, .receives = batch.receives, .parity = batch.parity},
               backend->own_stream());
    gin->finish(batch.parity, backend->own_stream());
    for (const Chunk& chunk : batch.receives) {
      const std::string arrived = read(chunk);
      if (load_acquire(&backend->monitor().halt) != 0) return false;
      if (load_acquire(&backend->monitor().breakdown) != kIntact)
        throw SystemError("the trial of GIN failed: a transfer gave up");
      const std::string due = trial_chunk(index, chunk.peer, rank, chunk.bytes);
      if (arrived == due) continue;
      throw SystemError(text("the trial of GIN failed: byte ",
                             std::ranges::mismatch(arrived, due).in1 - arrived.begin(), " of the ",
                             chunk.bytes, " that rank ", chunk.peer, " sent is wrong"));
    }
    return true;
  }

  std::byte* place_of(const Chunk& chunk) const { return backend->arenas().base[rank] + chunk.offset; }

  void write(const Chunk& chunk, const std::string& bytes) const {
    copy(place_of(chunk), bytes.data(), bytes.size(), backend->own_stream());
  }

  std::string read(const Chunk& chunk) const {
    std::string bytes(chunk.bytes, '\0');
    copy(bytes.data(), place_of(chunk), bytes.size(), backend->own_stream());
    return bytes;
  }

  int rank;
  std::vector<TrialBatch> batches;
  TrialSetup::Copy copy;
  std::shared_ptr<Backend> backend;
  std::shared_ptr<NetTransport> gin;
};

}  // namespace

void run_trial(const TrialSetup& setup, const std::shared_ptr<Backend>& backend,
               const std::shared_ptr<NetTransport>& gin) {
  const int rank = setup.mesh.rank();
  DetachedTask task(DetachedTask::Where::kOnThread, text("rank ", rank, ", trying GIN"),
                    TrialRun{rank, plan_trial(setup.links, setup.chunks), setup.copy, backend, gin});
  const Deadline deadline(setup.patience);
  try {
    await_together(setup.mesh, task, [&] {
      if (const std::optional<Error> error = gin->failure())
        throw SystemError(text("the trial of GIN failed: ", error->what()));
      if (deadline.passed())
        throw SystemError(text("the trial of GIN did not end within ", setup.patience.count(), " s"));
    });
  } catch (const Error&) {
    backend->halt();
    gin->halt();
    task.wait(Deadline(kHaltTakes));
    task.take_error();  // Every rank reports the first failure, which may have caused this one.
    throw;
  }
}

}  // namespace moeferry
