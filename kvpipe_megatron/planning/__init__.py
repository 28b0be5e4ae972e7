"""Model shapes, costs, partitions, strategies and the simulator. No torch."""
