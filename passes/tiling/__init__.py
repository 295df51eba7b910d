"""`mpk-tile`, which cuts tensor ops into grids of tasks, and the ways in which it cuts them."""
