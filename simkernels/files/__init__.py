"""Reading users' files in three stages, `formats`, `roles` and `join`, and writing ours."""
