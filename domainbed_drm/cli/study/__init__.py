"""Small experiments on made-up data: the paper's counterexample and bound, and the limits of the mixture."""
