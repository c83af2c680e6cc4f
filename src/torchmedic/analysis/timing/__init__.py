"""Works out where the time went, from profiler traces and from the ranks' own timings."""
