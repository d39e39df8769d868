"""The reporter: it follows a launch's journals, folds them into the state, and sends spans and metrics."""
