"""Launch plans: a repeated eager call replays the allocations and launches that an equal call made."""
