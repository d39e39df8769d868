"""What the model means: findings, objectives, explanations and comparisons."""
