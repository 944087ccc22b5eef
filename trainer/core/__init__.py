"""What every method trains with: the loop, devices, networks and scaling."""
