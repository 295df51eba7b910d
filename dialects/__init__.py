"""From values down to workers: `mpk`, `mpk_tile`, `mpk_task` and `mpk_sched`. Around them all, `mpk_loop`."""
