"""Runtime options, clones of users' modules, weight averaging and inference."""
