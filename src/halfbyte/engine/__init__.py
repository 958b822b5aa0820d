"""Token ids in, token ids out: scheduling, the paged cache and constrained sampling."""
