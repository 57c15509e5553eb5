"""What a model is asked to do. One module per workload."""
