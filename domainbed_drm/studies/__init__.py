"""The paper's counterexample and bound, as experiments."""
