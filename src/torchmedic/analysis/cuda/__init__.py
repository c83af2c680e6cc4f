"""What CUDA's errors say, and which of them only follow another."""
