"""Where the time went, from profiles, traces and the ranks' own timings."""
