#include "memory/probe.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "core/text.hpp"
#include "memory/region.hpp"
#include "system/os.hpp"

namespace moeferry {
namespace {

/// Why a setting forbids a way of sharing, or nothing. People set NCCL's variable where that way is broken.
std::string ban_by(const char* ours, const char* nccls, const char* banning_value) {
  const std::string setting = environment(ours);
  if (setting == "0") return text(ours, " is 0");
  if (setting == "1") return {};
  if (!setting.empty()) throw InvalidArgument(text(ours, " is \"", setting, "\"; it must be 0 or 1"));
  if (environment(nccls) != banning_value) return {};
  return text(nccls, " is ", banning_value, ", which ", ours, "=1 overrides");
}

/// For each rank, the lowest one that has the same value; -1 where `mine` is nothing.
std::vector<int> label_equals(Mesh& mesh, const std::optional<std::string>& mine) {
  const std::vector<std::string> all = mesh.all_gather_bytes(mine ? '=' + *mine : "");
  std::vector<int> labels;
  labels.reserve(all.size());
  for (const std::string& value : all)
    labels.push_back(value.empty() ? -1 : static_cast<int>(std::ranges::find(all, value) - all.begin()));
  return labels;
}

bool label_spans_machines(const Mesh& mesh, const std::vector<int>& labels, int rank) {
  for (int peer = 0; peer < mesh.size() && labels[rank] >= 0; ++peer) {
    if (labels[peer] == labels[rank] && mesh.machines()[peer] != mesh.machines()[rank]) return true;
  }
  return false;
}

/// One rank's part in a trial of one way of sharing.
class Probe {
 public:
  Probe(Mesh& mesh, AddressSpace& space, Sharing sharing) : mesh_(mesh), space_(space), sharing_(sharing) {}

  /// Makes and marks this rank's page.
  void offer() {
    const Piece piece{{0, space_.place_bytes()}, space_.allocate_shared(sharing_)};
    space_.fill(piece, mesh_.rank(), {});
    space_.map(mesh_.rank(), {&piece, 1});
    const std::uint64_t mark = mark_of(mesh_.rank());
    space_.copy(&page_of(mesh_.rank())->mark, &mark, sizeof(mark));
    handle_ = space_.export_handle(*piece.memory);
    memory_ = piece.memory;
  }

  /// Collective. Tries the pages of `circle`, unless there is an `obstacle` already.
  std::vector<Reach> run(const std::vector<int>& circle, const std::string& obstacle) {
    std::vector<MemoryHandle> pages = share_handles(mesh_, handle_, circle);
    std::string mine(mesh_.size(), 'n');
    mine[mesh_.rank()] = 'y';
    const std::string reason = obstacle.empty() ? try_pages(circle, pages, mine) : obstacle;

    std::vector<Reach> all;
    for (const std::string& found : mesh_.all_gather_bytes(mine + reason)) {
      if (std::ssize(found) < mesh_.size()) mesh_.fail_malformed(static_cast<int>(all.size()));
      Reach& reach = all.emplace_back(Reach{{}, found.substr(mesh_.size())});
      for (int peer = 0; peer < mesh_.size(); ++peer) reach.maps.push_back(found[peer] == 'y');
    }
    strike_lost_stores(all);
    return all;
  }

 private:
  struct Page {
    std::uint64_t mark;
    std::uint64_t copy_of_peers_mark;
    std::uint64_t stored_by[kMaxRanks];
  };
  static_assert(sizeof(Page) <= kProbeBytes);

  Page* page_of(int rank) const { return reinterpret_cast<Page*>(space_.place_of(rank)); }
  std::uint64_t mark_of(int rank) const { return mesh_.id() + rank; }

  /// Writes 'y' for each peer whose page works, and returns the first obstacle.
  std::string try_pages(const std::vector<int>& circle, std::vector<MemoryHandle>& pages,
                        std::string& found) {
    const bool by_fabric = sharing_ == Sharing::kByFabric;
    std::string obstacle;
    // A machine joins whole or not at all, and an import that fails can be slow. So one failure is enough.
    std::set<int> failed_machines;
    for (const int peer : circle) {
      const int machine = mesh_.machines()[peer];
      // A peer that has no page gives the reason itself.
      if (peer == mesh_.rank() || !pages[peer] || failed_machines.contains(machine)) continue;
      const std::optional<Error> error = error_of([&] {
        read_and_store(peer, std::move(pages[peer]));
        found[peer] = 'y';
      });
      if (error && by_fabric) failed_machines.insert(machine);
      if (error && obstacle.empty())
        obstacle =
            text(error->what(), by_fabric ? "" : "; if Slurm hides the other GPUs, use --gpu-bind=none");
    }
    return obstacle;
  }

  void read_and_store(int peer, MemoryHandle handle) {
    const Piece piece{{0, space_.place_bytes()}, space_.import_handle(std::move(handle), peer)};
    space_.map(peer, {&piece, 1});
    Page* own = page_of(mesh_.rank());
    // Copy the mark by way of this GPU, since the host could read the page without any peer access.
    std::uint64_t mark = 0;
    space_.copy(&own->copy_of_peers_mark, &page_of(peer)->mark, sizeof(mark));
    space_.copy(&mark, &own->copy_of_peers_mark, sizeof(mark));
    if (mark != mark_of(peer)) throw SystemError("a peer's memory can be mapped, but reads back wrong");
    // On a board that drops a kernel's stores, a copy can still work through the host. So store from a kernel
    // too.
    space_.store_as_worker(&page_of(peer)->stored_by[mesh_.rank()], mesh_.id());
  }

  /// Collective. Clears `maps` wherever a kernel's store did not arrive.
  void strike_lost_stores(std::vector<Reach>& all) {
    std::vector<std::uint64_t> stored(mesh_.size());
    mesh_.together([&] {
      if (memory_)
        space_.copy(stored.data(), page_of(mesh_.rank())->stored_by, std::span(stored).size_bytes());
    });
    std::string mine;
    for (const std::uint64_t word : stored) mine += word == mesh_.id() ? 'y' : 'n';
    const std::vector<std::string> arrived = mesh_.all_gather_bytes(mine);
    for (int to = 0; to < mesh_.size(); ++to) {
      if (std::ssize(arrived[to]) != mesh_.size()) mesh_.fail_malformed(to);
      for (int from = 0; from < mesh_.size(); ++from) {
        if (from == to || !all[from].maps[to] || arrived[to][from] == 'y') continue;
        all[from].maps[to] = false;
        if (all[from].obstacle.empty())
          all[from].obstacle = "a kernel's store to that memory does not arrive";
      }
    }
  }

  Mesh& mesh_;
  AddressSpace& space_;
  Sharing sharing_;
  std::shared_ptr<Physical> memory_;  ///< Null unless offer() has succeeded.
  MemoryHandle handle_;
};

/// No failure in here fails the construction: the machines then stay apart.
void probe_fabric(Mesh& mesh, AddressSpace& space, const std::string& node_name, std::string obstacle,
                  Site& site) {
  const int rank = mesh.rank();
  const auto attempt = [&](const std::function<void()>& step) {
    if (const std::optional<Error> error = obstacle.empty() ? error_of(step) : std::nullopt)
      obstacle = error->what();
  };
  const std::vector<int> names = label_equals(mesh, node_name);
  if (obstacle.empty() && !label_spans_machines(mesh, names, rank)) obstacle = "their node names differ";
  // A handle from another domain is never imported, since nothing says that the driver would refuse it.
  std::optional<std::string> domain;
  attempt([&] { domain = text(names[rank], ' ', space.fabric_domain()); });
  site.domains = label_equals(mesh, domain);
  if (obstacle.empty() && !label_spans_machines(mesh, site.domains, rank))
    obstacle = "no other machine is in its NVLink domain";

  Probe probe(mesh, space, Sharing::kByFabric);
  attempt([&] { probe.offer(); });
  std::vector<int> circle;
  for (int peer = 0; peer < mesh.size(); ++peer) {
    if (site.domains[peer] == site.domains[rank]) circle.push_back(peer);
  }
  site.fabric = probe.run(circle, obstacle);
}

}  // namespace

void probe_peers(Mesh& mesh, AddressSpace& space, bool across_machines, const std::string& node_name,
                 Site& site) {
  std::string ban;
  std::string fabric_ban;
  Probe probe(mesh, space, Sharing::kByDescriptor);
  mesh.together([&] {
    ban = ban_by("MOEFERRY_PEER_ACCESS", "NCCL_P2P_DISABLE", "1");
    fabric_ban = ban_by("MOEFERRY_FABRIC", "NCCL_MNNVL_ENABLE", "0");
    probe.offer();
  });
  const Topology machines(mesh.machines());
  site.reach = probe.run(machines.ranks_of(machines.node_of(mesh.rank())), ban);
  if (across_machines && machines.nodes() > 1)
    probe_fabric(mesh, space, node_name, ban.empty() ? fabric_ban : ban, site);
}

}  // namespace moeferry
