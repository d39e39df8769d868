"""Predicts what a change of settings or load would do, by replaying requests through a model of the scheduler."""
