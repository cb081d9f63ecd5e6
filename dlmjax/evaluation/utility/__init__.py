"""General ability, measured with the tasks and scoring of lm-evaluation-harness."""
