"""Adapters that give the target a head of its own, on what the last linear layer gets. See docs/target-head.md."""
