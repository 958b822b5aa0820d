"""The request router that Ray Serve uses for the replicas."""

# mypy: allow-untyped-calls

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class BalancedRouter(RequestRouter):
    """Sends a request to the replica that the `Balancer` chose, or else to the shortest queue."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None or pending_request.routing_context.should_backoff:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # marks any later try as a retry
        names = [getattr(argument, "replica", None) for argument in pending_request.args]
        for replica in candidate_replicas:
            if replica.replica_id.unique_id in names:
                if self.replica_queue_len_cache.get(replica.replica_id) is None:
                    # Or Ray would probe it, and pass it over unless it answered within 0.1 s.
                    self.on_new_queue_len_info(replica.replica_id, 0)
                return [[replica]]
        return [candidate_replicas]
