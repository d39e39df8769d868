"""The reporter: folds a launch's journals into the state, and exports that as spans and metrics."""
