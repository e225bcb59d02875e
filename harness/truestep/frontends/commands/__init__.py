"""The subcommands of `truestep`."""
