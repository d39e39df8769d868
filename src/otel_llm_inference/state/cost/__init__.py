"""The cost model: how long a step should take, as a function of its work that is fitted while the engine runs."""
