"""What every operator runs on: registration, autograd, launching and arguments."""
