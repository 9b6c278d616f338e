"""Rules that complete a command's flags. Each takes `Sources`, and returns others that know more."""
