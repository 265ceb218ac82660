"""What a run is asked to do: its options, its search space, and the identity that follows from them."""
