"""One training loop; objectives and fairness terms as pure functions."""
