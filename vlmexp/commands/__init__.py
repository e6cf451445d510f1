"""What each command does with a validated config. PyTorch is imported only once the cheap checks have passed."""
