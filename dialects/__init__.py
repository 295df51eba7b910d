"""The four dialects, from values down to workers: `mpk`, `mpk_tile`, `mpk_task` and `mpk_sched`."""
