"""What every actor is built from: start and stop, the turn loop, links and timers."""
