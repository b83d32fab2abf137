"""Reading users' files, and writing ours. Import the module that you need: some load pandas."""
