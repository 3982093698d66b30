#pragma once

#include "exchange/call_scope.hpp"

namespace moeferry {

/// A number of tokens that some rank is sure to have. Only a host wait leaves `capacity` at 0, and it makes
/// `max_tokens` exact.
inline int known_tokens(const RoutingShape& shape) {
  return static_cast<int>(shape.capacity == 0 ? shape.max_tokens : shape.tokens);
}

/// Decides whether a call on one node is pipelined, and queues its passes; see protocol/intranode/pass.hpp.
class Pipeline {
 public:
  /// `retires` is CallBase::retires for the last pass.
  Pipeline(CallScope& scope, Workers workers, bool retires);

  bool suits(const DispatchParams& call) const;
  /// Whether a dispatch gains from pushing its rows into the peers' pools, which only a pipeline does.
  static bool pushes(const CallScope& scope, Workers workers, const DispatchParams& call);
  /// Queues the plan and, unless the call uses the pool, the sending of the first round. If the host is to
  /// wait for the counts, this returns the ticket to wait for.
  Ticket start(const DispatchParams& call, const RoutingShape& shape) const;
  // One of these two sends the rows of a call that has used the pool so far.
  void stage(const DispatchParams& call, const RoutingShape& shape) const;
  void push(const DispatchParams& call, const RoutingShape& shape) const;
  /// Queues the rest of a dispatch of one round.
  void receive(const DispatchParams& call, const RoutingShape& shape) const;
  /// For a dispatch that is not pipelined, once its outputs are bound: whether copy_behind() pays.
  bool copies_behind(const DispatchParams& call) const;
  void copy_behind(const DispatchParams& call, const RoutingShape& shape) const;

  bool suits(const CombineParams& call, const RoutingShape& shape) const;
  void combine(const CombineParams& call, const RoutingShape& shape) const;
  /// For a combine that is not pipelined. If it pays, this queues the sums of each token's rows, and points
  /// `call` at them.
  void sum_ahead(CombineParams& call, const RoutingShape& shape) const;

 private:
  struct Blocks {
    bool link = false;
    bool local = false;
  };

  bool pays_for(std::int64_t bytes, std::int64_t least_per_sm) const;
  template <class Params>
  void launch(const Params& call, const Pass& pass, Phase phase, Blocks blocks, bool last = false) const;

  CallScope& scope_;
  Workers workers_;
  /// The SMs that the local blocks get beside the link blocks.
  int spare_sms_;
  bool retires_;
};

}  // namespace moeferry
