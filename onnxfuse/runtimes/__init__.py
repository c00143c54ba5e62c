"""What each runtime can run. No other package knows a runtime or a target by its name."""
