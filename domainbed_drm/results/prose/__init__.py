"""What is said in words beside the numbers: notes, the verdict, and the meaning of names."""
