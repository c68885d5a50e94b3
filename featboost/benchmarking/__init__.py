"""The comparison of backbones and heads by time and score, on the user's data and machine."""
