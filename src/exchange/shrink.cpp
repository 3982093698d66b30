#include <algorithm>
#include <utility>

#include "exchange/construct.hpp"
#include "group/rendezvous.hpp"
#include "group/vote.hpp"

namespace moeferry {

Exchange Exchange::shrink(const std::function<std::vector<int>(const std::vector<int>& survivors)>& place) {
  if (!state_) throw InvalidArgument("the exchange was moved from");
  const std::shared_ptr<Lifecycle> old = state_->lifecycle;
  Origin origin = old->origin();
  WaitLimits limits = limits_for(origin);
  limits.timeout = state_->options.timeout;
  limits.interrupted = [old = std::weak_ptr(old), interrupted = std::move(limits.interrupted)] {
    const std::shared_ptr<Lifecycle> lifecycle = old.lock();
    return (lifecycle && lifecycle->abort_requested()) || interrupted();
  };

  // The old mesh stays until the end: its goodbye would make a slower voter drop this rank.
  const std::unique_ptr<Mesh> old_mesh = old->close_for_shrink();
  Endpoint endpoint(origin.options.node);
  const Survivors survivors = vote(*old_mesh, endpoint.card(), limits);
  const int rank =
      static_cast<int>(std::ranges::find(survivors.ranks, state_->rank) - survivors.ranks.begin());
  std::unique_ptr<Mesh> mesh = connect_mesh(rank, endpoint, survivors.cards, limits, old_mesh->hub());

  mesh->together([&] { origin.options.placement = place ? place(survivors.ranks) : std::vector<int>(); });
  if (origin.options.num_experts == 0) origin.options.num_experts = state_->options.num_experts;
  std::vector<int> original_ranks;
  original_ranks.reserve(survivors.ranks.size());
  for (const int survivor : survivors.ranks) original_ranks.push_back(state_->original_ranks[survivor]);
  return Exchange(construct(std::move(mesh), origin, std::move(original_ranks)));
}

}  // namespace moeferry
