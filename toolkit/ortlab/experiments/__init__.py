"""Many runs at once: the rate finder and sweeps; and toy problems to teach with."""
