"""What everything that computes with torch shares: random streams, devices, and the state of modules."""
