"""Training. Read `loop`, then `step`, then `update`."""
