"""Whether B can take the place of A: all that `compare` looks at beside the speed."""
