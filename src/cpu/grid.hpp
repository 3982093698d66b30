#pragma once

#include <barrier>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <span>

#include "core/net_transport.hpp"
#include "cpu/doorbell.hpp"
#include "cpu/row_kernels.hpp"
#include "cpu/streaming.hpp"
#include "protocol/common/block.hpp"

namespace moeferry::cpu {

/// What the one or two threads of a block share.
struct BlockSite {
  static constexpr int kWorkspaceBytes = 512 << 10;
  static_assert(kWorkspaceBytes >=
                lasting_bytes(kMaxRanks, kMaxExperts, true) + 2 * (kMaxTopK + 2) * sizeof(Term));

  alignas(64) std::byte workspace[kWorkspaceBytes];
  std::barrier<> barrier{2};
  bool votes[2];
};

/// One thread's view of a call's workers; see protocol/common/block.hpp.
struct Grid {
  static constexpr bool kDecode = false;

  int thread_index;
  int thread_count;
  int block_index;
  int block_count;
  bool is_link_block = true;
  BlockSite* site;
  std::span<std::byte* const> arenas;
  std::span<std::byte* const> pools;
  int rank;
  RowKernels kernels;
  bool large_output = false;
  /// Polls before a wait goes to sleep.
  unsigned spins;
  /// Asks whether the caller was interrupted. Null except on the caller's own thread.
  const std::function<void()>* poll_host;

  int thread() const { return thread_index; }
  int threads() const { return thread_count; }
  int block() const { return block_index; }
  int blocks() const { return block_count; }
  bool faces_link() const { return is_link_block; }
  std::byte* workspace() const { return site->workspace; }
  static int workspace_bytes() { return BlockSite::kWorkspaceBytes; }
  std::byte* arena(int of) const { return arenas[of]; }
  std::byte* pool(int of) const { return pools[of]; }
  static void admit_next_kernel() {}
  static const PutPort& puts(const void* port) { return *static_cast<const PutPort*>(port); }

  void sync_block() const {
    if (thread_count > 1) site->barrier.arrive_and_wait();
  }

  bool block_any(bool vote) const {
    if (thread_count == 1) return vote;
    site->votes[thread_index] = vote;
    sync_block();
    const bool result = site->votes[0] || site->votes[1];
    sync_block();
    return result;
  }

  static Word now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  std::uint32_t doorbell() const { return bell(rank).rings(); }

  /// True if it took long enough for the clock to be worth reading.
  bool pause(unsigned polls, std::uint32_t rings_seen) const {
    if (polls <= spins) {
      for (int i = 0; i < 4; ++i) relax();
      return false;
    }
    bell(rank).sleep(rings_seen);
    if (poll_host && *poll_host) (*poll_host)();
    return true;
  }

  void wake() const {
    for (int q = 0; q < static_cast<int>(arenas.size()); ++q) {
      if (arenas[q]) bell(q).ring();
    }
  }

  [[noreturn]] static void trap() { std::abort(); }
  static void prefetch(const void* /*address*/) {}

  void fill(std::byte* data, std::int64_t bytes, std::uint8_t value) const {
    if (thread_index == 0 && bytes > 0) std::memset(data, value, bytes);
  }

  template <class Job, class SideWork = NoSideWork>
  void scatter(const Job& job, Scratch /*scratch*/, SideWork side_work = {}) const {
    sync_block();
    side_work();
    each_item(job, [&](const auto& item) {
      // Quantises once; the other ranks get a copy of the first one's row.
      Row quantized;
      for (int k = 0; k < job.width; ++k) {
        const Copy copy = job.copy(item, k);
        if (!copy.to.data) continue;
        if (job.format.quantize != Quantize::kNone && !quantized.data) {
          kernels.quantize(copy.from, copy.to, job.format);
          quantized = copy.to;
        } else {
          copy_row(quantized.data ? quantized : copy.from, copy.to, job.format,
                   large_output && job.format.to_output);
        }
      }
    });
  }

  template <class Job>
  void weigh(const Job& job) const {
    each_item(job, [&](const auto& item) {
      for (int k = 0; k < job.width; ++k) {
        if (const Weighing row = job.weighing(item, k); row.to) kernels.weigh(row, job.format, large_output);
      }
    });
  }

  template <class Job>
  void reduce(const Job& job, Scratch scratch) const {
    Term* terms = reinterpret_cast<Term*>(scratch.data) + thread_index * job.width;
    each_item(job, [&](const auto& item) {
      std::size_t count = 0;
      for (int k = 0; k < job.width; ++k) {
        const Term term = job.term(item, k);
        if (term.data) std::construct_at(terms + count++, term);
      }
      kernels.sum({terms, count}, job.columns, job.format, item.to, large_output && job.format.to_output);
    });
  }

 private:
  Doorbell& bell(int of) const { return *reinterpret_cast<Doorbell*>(arenas[of] + ArenaLayout::doorbell()); }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  static void copy_row(const Row& from, const Row& to, const CopyFormat& format, bool streams) {
    if (streams) {
      stream_copy(to.data, from.data, format.bytes);
    } else {
      std::memcpy(to.data, from.data, format.bytes);
    }
    if (format.scale_bytes == 0) return;
    const int run = from.scale_step == 4 && to.scale_step == 4 ? format.scale_bytes : format.scale_unit;
    for (int i = 0; i < format.scale_bytes; i += run) std::memcpy(to.scale_byte(i), from.scale_byte(i), run);
  }

  template <class Job, class Body>
  void each_item(const Job& job, Body&& body) const {
    sync_block();
    const Range mine = Range{0, job.items}.part_of_power(thread_index, thread_count - 1);
    for (int i = mine.begin; i < mine.end; ++i) {
      const auto item = job.locate(i);
      if (item.wanted) body(item);
    }
    if (large_output) finish_streaming();
    sync_block();
  }
};

}  // namespace moeferry::cpu
