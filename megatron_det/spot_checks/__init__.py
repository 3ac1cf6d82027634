"""`--spot-check`: replicas run one and the same extra microbatch, and name a rank that computes otherwise."""
